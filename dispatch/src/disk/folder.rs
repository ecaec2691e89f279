//! The folder of saved prefixes, which any number of models and processes may share.
//!
//! A file is ours if it is a regular one and has a [`Name`]. No other is read, counted or removed. A writer holds the
//! folder's lock from making room until its file has its name, so the limit holds, and a temporary file that is found
//! under the lock has been left by a process that died. Readers take no lock, since a file never changes.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::format::checksum;
use super::name::Name;
use crate::{Error, Result, warn};

/// What follows a file's name while it is written.
const TEMPORARY: &str = ".tmp";
/// A file whose date is further ahead than this was written by a wrong clock, and counts as the oldest.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// A folder in which prefixes outlast the process, within a size.
#[derive(Clone, Debug)]
pub struct PrefixFolder {
    path: PathBuf,
    most_bytes: u64,
}

/// A file that may have to make way.
struct Occupant {
    name: Name,
    bytes: u64,
    last_used: SystemTime,
}

/// The folder's lock, which is given back when this is dropped.
struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a forked process has the descriptor too.
        _ = self.0.unlock();
    }
}

/// Another process may have been first.
fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

impl PrefixFolder {
    /// Makes the folder if it is absent, and refuses one in which no file can be made.
    pub fn open(path: &Path, most_bytes: u64) -> Result<Self> {
        let folder = Self { path: path.to_owned(), most_bytes };
        let probed = folder.make().and_then(|()| tempfile::tempfile_in(path));
        probed.map_err(|error| Error::Usage(format!("{}: cannot keep prefixes there: {error}", path.display())))?;
        Ok(folder)
    }

    /// Prompts are private, so only the user may look into it.
    fn make(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn most_bytes(&self) -> u64 {
        self.most_bytes
    }

    fn path_of(&self, name: &Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    /// Whether a name is taken, even by what is not ours.
    pub(super) fn has(&self, name: &Name) -> bool {
        self.path_of(name).symlink_metadata().is_ok()
    }

    /// The names of its regular files, whoever made them.
    fn file_names(&self) -> io::Result<impl Iterator<Item = String> + use<>> {
        let entries = fs::read_dir(&self.path)?.flatten();
        let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        Ok(files.filter_map(|file| file.file_name().into_string().ok()))
    }

    /// The files of every model. A folder that cannot be read has none, and the next write will tell of it.
    pub(super) fn names(&self) -> impl Iterator<Item = Name> {
        self.file_names().into_iter().flatten().filter_map(|text| Name::parse(&text))
    }

    /// What `read` makes of a file. One that is damaged is removed, so that it can be written again.
    pub(super) fn read<T>(&self, name: &Name, read: impl FnOnce(File) -> io::Result<T>) -> Option<T> {
        let path = self.path_of(name);
        let error = match File::open(&path).and_then(read) {
            Ok(found) => return Some(found),
            Err(error) => error,
        };
        // One that is absent has just made way for another process's.
        if error.kind() != ErrorKind::NotFound {
            warn(format_args!("{}: this saved prefix is not used: {error}", path.display()));
        }
        if error.kind() == ErrorKind::InvalidData {
            _ = remove(&path);
        }
        None
    }

    /// Notes that files have been used, as far as they are still there.
    pub(super) fn touch(&self, names: &[Name], when: SystemTime) {
        for name in names {
            let path = self.path_of(name);
            if path.symlink_metadata().is_ok_and(|found| found.is_file()) {
                _ = File::open(path).and_then(|file| file.set_modified(when));
            }
        }
    }

    fn lock(&self) -> io::Result<Lock> {
        self.make()?;
        let folder = File::open(&self.path)?;
        folder.lock()?;
        Ok(Lock(folder))
    }

    /// Removes what dead processes have left, and what is past the limit.
    pub(super) fn tidy(&self) -> io::Result<()> {
        self.make_room(&self.lock()?, 0)
    }

    /// Removes temporary files, and gives the others in the order in which they make way.
    fn sweep(&self, _: &Lock) -> io::Result<Vec<Occupant>> {
        let latest = SystemTime::now() + CLOCK_SKEW;
        let mut occupants = Vec::new();
        for text in self.file_names()? {
            let path = self.path.join(&text);
            if text.strip_suffix(TEMPORARY).and_then(Name::parse).is_some() {
                remove(&path)?;
            } else if let Some(name) = Name::parse(&text)
                && let Ok(found) = path.symlink_metadata()
            {
                let modified = found.modified()?;
                let last_used = if modified > latest { SystemTime::UNIX_EPOCH } else { modified };
                occupants.push(Occupant { name, bytes: found.len(), last_used });
            }
        }
        // The files of one prefix have one date. It goes from its end, since a file is no use without those before it.
        occupants.sort_by_key(|file| (file.last_used, Reverse(file.name.start)));
        Ok(occupants)
    }

    /// Removes the least recently used files until so many more bytes are within the limit.
    fn make_room(&self, lock: &Lock, bytes: u64) -> io::Result<()> {
        let occupants = self.sweep(lock)?;
        let mut total = occupants.iter().fold(bytes, |total, file| total.saturating_add(file.bytes));
        for file in occupants {
            if total <= self.most_bytes {
                break;
            }
            remove(&self.path_of(&file.name))?;
            total = total.saturating_sub(file.bytes);
        }
        Ok(())
    }

    /// Has `put` add a file of so many bytes. A disk may fill before the limit is reached, and must not then keep its old
    /// prefixes for ever. So older files of that size make way for one more try, and the error is given even so.
    fn add(&self, lock: &Lock, bytes: u64, used: SystemTime, put: impl Fn() -> io::Result<()>) -> io::Result<()> {
        self.make_room(lock, bytes)?;
        let Err(error) = put() else { return Ok(()) };
        if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
            let mut freed = 0;
            for file in self.sweep(lock)? {
                if freed >= bytes || file.last_used >= used {
                    break;
                }
                remove(&self.path_of(&file.name))?;
                freed += file.bytes;
            }
            put()?;
        }
        Err(error)
    }

    /// Seals `contents`, and gives them a name once they are whole. It does not wait for the disk, since the checksum
    /// shows what a loss of power has torn.
    pub(super) fn write(&self, name: &Name, contents: &[u8], used: SystemTime) -> io::Result<()> {
        let checksum = checksum(name, contents);
        let lock = self.lock()?;
        if self.has(name) {
            return Ok(());
        }
        let temporary = self.path.join(format!("{name}{TEMPORARY}"));
        let put = || {
            let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
            let mut finish = || {
                file.write_all(contents)?;
                file.write_all(&checksum)?;
                file.set_modified(used)?;
                fs::rename(&temporary, self.path_of(name))
            };
            finish().inspect_err(|_| _ = remove(&temporary))
        };
        self.add(&lock, (contents.len() + checksum.len()) as u64, used, put)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::name::{Link, Owner};
    use crate::state::Kind;

    #[test]
    fn on_a_full_disk_only_older_prefixes_make_way() {
        const FILES_THAT_FIT: usize = 3;
        let path = tempfile::tempdir().unwrap();
        let folder = PrefixFolder::open(path.path(), u64::MAX).unwrap();
        // Adds a block of the prefix that was used at that second, and gives what the folder then has.
        let add = |second: u64, start: usize| {
            let link = Link::default();
            let name =
                Name { owner: Owner(second.into()), kind: Kind::Block, start, end: 9, before: link, after: link };
            let used = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            let is_full = || folder.names().count() == FILES_THAT_FIT;
            let put = || {
                if is_full() {
                    return Err(ErrorKind::StorageFull.into());
                }
                fs::write(folder.path_of(&name), "x")?;
                File::open(folder.path_of(&name))?.set_modified(used)
            };
            let was_full = is_full();
            assert_eq!(folder.add(&folder.lock().unwrap(), 1, used, put).is_err(), was_full);
            let mut kept = Vec::from_iter(folder.names().map(|name| (name.owner.0, name.start)));
            kept.sort();
            kept
        };
        add(1, 0);
        add(1, 1);
        add(2, 0);
        assert_eq!(add(2, 1), [(1, 0), (2, 0), (2, 1)]);
        assert_eq!(add(2, 2), [(2, 0), (2, 1), (2, 2)]);
        assert_eq!(add(2, 3), [(2, 0), (2, 1), (2, 2)]);
    }
}
