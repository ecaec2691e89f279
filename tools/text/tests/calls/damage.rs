//! Random calls are written in each format, and then damaged. Each must be read as it was meant, or come back as text.

use fastrand::Rng;
use hipc_text::{Piece, Said};
use serde_json::{Value, json};

use crate::families::{Arguments, Atom, FORMATS, Format, calls, expected, joined};

/// What strings are made of: all that could be taken for structure.
const WORDS: [&str; 22] = [
    "alpha",
    "two words",
    "\n",
    "\"",
    "\"quoted\"",
    "it's",
    "\\",
    "C:\\new",
    ", ",
    ": ",
    "{",
    "}",
    "[1, 2]",
    ")",
    "猫",
    "42",
    "null",
    "<b>",
    "</b>",
    "<think>",
    "</think>",
    "<|im_start|>",
];

fn text(random: &mut Rng, format: &Format, with_markers: bool) -> String {
    let mut words = WORDS.to_vec();
    if with_markers {
        // A quote token can stand in no string.
        words.extend(format.tokens.split_whitespace().filter(|&token| format.arguments != Arguments::Quoted(token)));
        words.retain(|&word| word != "</arg_value>");
    }
    let length = if random.u8(..8) == 0 { 60 } else { random.usize(..5) };
    let middle = String::from_iter((0..length).map(|_| words[random.usize(..words.len())]));
    format!("a{middle}z")
}

fn random_calls(random: &mut Rng, format: &Format, with_markers: bool) -> Vec<(&'static str, Value)> {
    let count = if format.between.is_some() { random.usize(1..=2) } else { 1 };
    let call = |name| {
        let mut members =
            vec![("path", json!(text(random, format, false))), ("text", json!(text(random, format, with_markers)))];
        let optional = [
            ("count", json!(random.i64(..))),
            ("names", json!([text(random, format, false), "b"])),
            ("options", json!({ "dry": true })),
            ("note", json!("17")),
        ];
        for member in optional {
            if random.u8(..3) == 0 {
                members.push(member);
            }
        }
        random.shuffle(&mut members);
        (name, Value::from_iter(members))
    };
    ["save", "send"][..count].iter().copied().map(call).collect()
}

/// One slip, of the kinds that models make.
fn damage(random: &mut Rng, format: &Format, atoms: &mut Vec<Atom>) {
    let places = |wanted: fn(&Atom) -> bool| Vec::from_iter((0..atoms.len()).filter(|&at| wanted(&atoms[at])));
    let structure = random.choice(places(|atom| matches!(atom, Atom::Structure(_)))).unwrap();
    let escaped = random.choice(places(|atom| matches!(atom, Atom::Data(text) if text.contains('\\'))));
    let has_escapes = matches!(format.arguments, Arguments::Json | Arguments::Python);
    let text = atoms[structure].text().to_owned();
    match (random.u8(..6), escaped.filter(|_| has_escapes)) {
        (0, Some(at)) => atoms[at] = Atom::Data(unescaped(atoms[at].text(), 'n', '\n')),
        // Without its backslashes, this would be two sound strings of a list.
        (1, Some(at)) if !atoms[at].text().contains(r#"\", \""#) => {
            atoms[at] = Atom::Data(unescaped(atoms[at].text(), '"', '"'))
        }
        // A line break or a quote too many, beside a bare string, is a part of that string.
        (2, _) if text.len() > 1 || "}]".contains(&text) => atoms.insert(structure, Atom::Structure(text)),
        (3, _) if text.contains('"') => {
            atoms[structure] = Atom::Structure(if text == "\"" { "'" } else { "\"" }.into())
        }
        _ => _ = atoms.remove(structure),
    }
}

/// JSON text in which one kind of escape is written as its character.
fn unescaped(text: &str, letter: char, character: char) -> String {
    let parts = text.split("\\\\").map(|part| part.replace(&format!("\\{letter}"), &character.to_string()));
    Vec::from_iter(parts).join("\\\\")
}

#[test]
fn a_sound_call_is_read_whatever_its_strings_hold() {
    for format in &FORMATS {
        let model = format.model();
        let mut random = Rng::with_seed(1);
        for _ in 0..150 {
            let meant = random_calls(&mut random, format, true);
            let text = joined(&format.write(&meant));
            let said = model.read(&text);
            // Tags have no escapes, so a string that spells them may have two readings.
            let spells_tags = meant.iter().any(|(_, arguments)| arguments["text"].as_str().unwrap().contains("<arg_"));
            if spells_tags && said.calls.len() < meant.len() {
                assert!(calls(&said).iter().all(|call| meant.contains(call)), "{}: {text}", format.name);
                continue;
            }
            assert_eq!((calls(&said), &*said.content, &*said.reasoning), (meant, "", ""), "{}: {text}", format.name);
        }
    }
}

#[test]
fn a_damaged_call_is_read_as_it_was_meant_or_comes_back_as_text() {
    for format in &FORMATS {
        let model = format.model();
        let mut random = Rng::with_seed(2);
        let mut mended = 0;
        for _ in 0..500 {
            let meant = random_calls(&mut random, format, false);
            let mut atoms = format.write(&meant);
            damage(&mut random, format, &mut atoms);
            let text = joined(&atoms);
            let said = model.read(&text);
            let found = calls(&said);
            assert!(found.iter().all(|call| meant.contains(call)), "{} misreads {text}\nas {found:?}", format.name);
            for lost in meant.iter().filter(|&call| !found.contains(call)) {
                let shown = format!("{}{}", said.reasoning, said.content);
                assert!(shown.contains("path") && shown.contains("text"), "{} loses {lost:?} of {text}", format.name);
            }
            mended += usize::from(found == meant);
        }
        assert!((50..475).contains(&mended), "{}: {mended} were mended", format.name);
    }
}

#[test]
fn a_call_that_a_limit_cuts_short_is_never_given_in_part() {
    for format in &FORMATS {
        let model = format.model();
        let mut random = Rng::with_seed(3);
        for _ in 0..200 {
            let meant = random_calls(&mut random, format, false);
            let whole = joined(&format.write(&meant));
            let text = &whole[..whole.floor_char_boundary(random.usize(..whole.len()))];
            let pieces = model.pieces(text, &expected(), true);

            // A client that reads a stream sees no break, so the arguments of a broken call must not be JSON.
            let mut streamed = String::new();
            for piece in &pieces {
                match piece {
                    Piece::CallStart(_) => streamed.clear(),
                    Piece::Arguments(more) => streamed += more,
                    Piece::CallBroken => assert!(serde_json::from_str::<Value>(&streamed).is_err(), "{text}"),
                    _ => {}
                }
            }
            let said = Said::from_iter(pieces);
            assert!(meant.starts_with(&calls(&said)), "{}: {text}", format.name);
        }
    }
}

#[test]
fn long_arguments_come_as_they_are_written() {
    let arguments = json!({ "path": "a", "text": "A \"line\".\n".repeat(100) });
    for format in &FORMATS {
        let text = joined(&format.write(&[("save", arguments.clone())]));
        let pieces = format.model().pieces(&text, &expected(), false);
        let lengths =
            pieces.iter().filter_map(|piece| if let Piece::Arguments(text) = piece { Some(text.len()) } else { None });
        assert!(lengths.max().unwrap() < 200 && !pieces.contains(&Piece::CallBroken), "{}", format.name);
        assert_eq!(calls(&Said::from_iter(pieces)), [("save", arguments.clone())], "{}", format.name);
    }
}
