//! The rules of an encoder's program.

use crate::common::{refusal, says};

/// An encoder of texts with these steps after its embedding.
fn encoder(fields: &str, steps: &str) -> String {
    format!(
        r#"Program(version: 1, {fields} steps: [Lookup(in: "token", out: "x", weight: "table", shape: "[10, 16]"), {steps}],
            safetensors: (model_types: ["test"]))"#
    )
}

#[test]
fn each_broken_rule_of_pooling_is_named() {
    let cases = [
        (r#"Pool(how: "'mean'")"#, "never reaches `Vector`"),
        (r#"Pool(how: "'median'"), Vector()"#, "`mean`, `max`, `first`, `last` or `join`"),
        (r#"Pool(how: "'join'"), Vector()"#, "texts differ in length"),
        (r#"Pool(how: "'mean'"), Pool(how: "'max'"), Vector()"#, "pooled already"),
        (r#"Pool(out: "y", how: "'mean'"), Map(is: "x + y"), Vector()"#, "only its result and weights"),
        (r#"Pool(how: "'mean'"), Map(is: "x + position"), Vector()"#, "only its result and weights"),
        (r#"Input(of: "pixels"), Pool(how: "'mean'"), Vector()"#, "a text's rows have a `segment`, and no `pixels`"),
        ("Vector()", "`Pool`"),
        ("Logits()", "`Logits`"),
    ];
    for (steps, fault) in cases {
        says(&refusal(&encoder("encodes: Text(),", steps)), &[fault]);
    }
}

#[test]
fn a_pair_of_texts_gets_one_score() {
    let text = encoder("encodes: Text(pairs: true),", r#"Pool(how: "'first'"), Vector()"#);
    says(&refusal(&text), &["one score", "gives 16"]);
}

#[test]
fn a_decoder_cannot_pool() {
    says(&refusal(&encoder("", r#"Pool(how: "'mean'"), Logits()"#)), &["`Pool`", "has `encodes`"]);
}
