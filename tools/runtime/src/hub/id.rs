//! How a user names a model on the Hub: by an id, or by an address from a browser.

use std::fmt;

use percent_encoding::percent_decode_str;

/// The hosts whose addresses stand for ids.
const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];
pub(super) const MAIN: &str = "main";

/// `owner/name`, perhaps with `@revision`, and with `:choice` for one of a repository's GGUF models.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Id {
    pub(super) owner: String,
    pub(super) name: String,
    /// A branch, a tag or a commit.
    pub(super) revision: Option<String>,
    pub(super) choice: Option<String>,
}

/// Whether a text may be a name in an id, and so in a path of the cache.
fn is_plain(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// The text before the first `separator`, and that after it if there is one.
fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl Id {
    /// Gives nothing for what looks like a path.
    pub fn parse(text: &str) -> Option<Self> {
        let without_scheme = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
        match HOSTS.iter().find_map(|host| without_scheme.strip_prefix(host)) {
            Some(path) => Self::from_address(path),
            None => Self::from_short(text.strip_prefix("hf://").unwrap_or(text)),
        }
    }

    /// The revision and the choice may come in either order.
    fn from_short(text: &str) -> Option<Self> {
        let (repository, choice) = split(text, ':');
        let (repository, revision) = split(repository, '@');
        let (choice, revision) = match (choice, revision) {
            (Some(choice), None) => (Some(split(choice, '@').0), split(choice, '@').1),
            given => given,
        };
        let (owner, name) = repository.split_once('/')?;
        let is_file = [".json", ".safetensors", ".gguf"].iter().any(|ending| name.ends_with(ending));
        let id = Self {
            owner: owner.to_owned(),
            name: name.to_owned(),
            revision: revision.map(str::to_owned),
            choice: choice.map(str::to_owned),
        };
        (!is_file && id.is_well_formed()).then_some(id)
    }

    /// `path` is what follows the host: the page of a repository, of a folder in it, or of a file.
    fn from_address(path: &str) -> Option<Self> {
        let (path, query) = split(split(path, '#').0, '?');
        let segments = Vec::from_iter(path.trim_end_matches('/').splitn(5, '/'));
        let [owner, name, "tree" | "blob" | "resolve" | "raw", revision, inside @ ..] = &segments[..] else {
            let shown = query.and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("show_file_info=")));
            let id = Self::from_short(path.trim_end_matches('/'))?;
            return Some(Self { choice: id.choice.or(shown.map(decoded)), ..id });
        };
        // Any other file stands for the model of its folder.
        let choice = |inside: String| match inside.rsplit_once('/') {
            _ if inside.ends_with(".gguf") || segments[2] == "tree" => Some(inside),
            Some((folder, _)) => Some(folder.to_owned()),
            None => None,
        };
        let id = Self {
            owner: (*owner).to_owned(),
            name: (*name).to_owned(),
            revision: Some(decoded(revision)),
            choice: inside.first().map(|inside| decoded(inside)).and_then(choice),
        };
        id.is_well_formed().then_some(id)
    }

    fn is_well_formed(&self) -> bool {
        is_plain(&self.owner) && is_plain(&self.name) && self.revision().split('/').all(is_plain)
    }

    pub(super) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or(MAIN)
    }

    pub(super) fn repository(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository())?;
        if let Some(revision) = &self.revision {
            write!(f, "@{revision}")?;
        }
        self.choice.iter().try_for_each(|choice| write!(f, ":{choice}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Id;

    #[test]
    fn paths_are_not_ids() {
        let paths =
            ["model", "./a/b", "/a/b", "a/b/c", "a/model.gguf", "a/config.json", "../b", "a/", "a/b@../c", "a/b@"];
        let elsewhere = ["https://example.org/a/b", "https://huggingface.co/datasets/a/b", "hf.co/a/b/tree/..%2Fc"];
        for text in paths.into_iter().chain(elsewhere) {
            assert_eq!(Id::parse(text), None, "{text}");
        }
    }

    #[test]
    fn each_spelling_gives_its_id() {
        let spellings = [
            ("a/b@v1.0", "a/b@v1.0"),
            ("a/b@refs/pr/3:Q8_0", "a/b@refs/pr/3:Q8_0"),
            ("a/b:Q8_0@dev", "a/b@dev:Q8_0"),
            ("hf://a/b", "a/b"),
            ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
            ("https://huggingface.co/a/b/", "a/b"),
            ("https://huggingface.co/a/b?library=transformers#usage", "a/b"),
            ("https://huggingface.co/a/b?show_file_info=m-Q8_0.gguf", "a/b:m-Q8_0.gguf"),
            ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3", "a/b@refs/pr/3"),
            ("https://huggingface.co/a/b/tree/main/Q8_0", "a/b@main:Q8_0"),
            ("https://huggingface.co/a/b/blob/main/step-5/config.json", "a/b@main:step-5"),
            ("https://huggingface.co/a/b/blob/main/config.json", "a/b@main"),
            ("https://huggingface.co/a/b/resolve/main/x/my%20m.gguf?download=true", "a/b@main:x/my m.gguf"),
        ];
        for (text, id) in spellings {
            assert_eq!(Id::parse(text).map(|id| id.to_string()).as_deref(), Some(id), "{text}");
        }
    }
}
