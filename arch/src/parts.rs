//! The names of files that are numbered parts of one model, such as `<stem>-00002-of-00003.gguf`.

/// The name of one part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PartName<'a> {
    pub stem: &'a str,
    /// Which part this is, from 1.
    pub number: usize,
    pub count: usize,
    extension: &'a str,
}

impl<'a> PartName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, extension) = name.rsplit_once('.')?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        if number.len() != 5 || count.len() != 5 || count == "00000" {
            return None;
        }
        Some(Self { stem, number: number.parse().ok()?, count: count.parse().ok()?, extension })
    }

    /// The file name of the same model's part with this number.
    pub fn part(self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}.{}", self.stem, self.count, self.extension)
    }

    /// The file names of all the model's parts, in order.
    pub fn all(self) -> impl Iterator<Item = String> {
        (1..=self.count).map(move |number| self.part(number))
    }
}

/// Whether a path's last name starts with a dot. Such a file is a tool's own note, like the `._*` that macOS leaves.
pub(crate) fn is_hidden(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with('.'))
}
