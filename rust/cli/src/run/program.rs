//! Finding a program, and telling whether a preloaded library would reach it.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use elf::abi::PT_INTERP;
use elf::endian::AnyEndian;
use elf::ElfStream;
use nix::unistd::{access, getgid, getuid, AccessFlags};

use super::sys;

/// The kernel follows this many `#!` lines, and reads this many bytes of each.
const INTERPRETER_LIMIT: usize = 5;
const HEAD_LENGTH: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It calls the C library that `libsdp.so` was built for. So does what we cannot tell about.
    Dynamic,
    /// As `Dynamic`, but set-user-ID or the like.
    Privileged,
    /// It has its own C library, or one that cannot load ours.
    Static,
    /// It makes its own system calls, however it is linked.
    Go,
    /// Neither the library nor the filter fits it.
    Foreign,
}

/// The file that `execvp` would run.
pub fn find(name: &OsStr) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    if name.as_bytes().contains(&b'/') {
        return Some(name.into()).filter(runnable);
    }
    let search = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    env::split_paths(&search).map(|directory| directory.join(name)).find(runnable)
}

impl Kind {
    /// What a program is or, for a script, what its interpreter is.
    pub fn of(path: &Path) -> Self {
        let chain = std::iter::successors(Some(path.to_owned()), |path| interpreter(path));
        let path = chain.take(1 + INTERPRETER_LIMIT).last().unwrap_or_default();
        match Self::of_elf(&path).unwrap_or(Self::Dynamic) {
            Self::Dynamic if gains_privileges(&path) => Self::Privileged,
            kind => kind,
        }
    }

    fn of_elf(path: &Path) -> Option<Self> {
        let (file, ours) = (open(path)?, open(Path::new("/proc/self/exe")));
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
        if let Some(Ok(ours)) = ours.map(ElfStream::<AnyEndian, _>::open_stream) {
            if (elf.ehdr.class, elf.ehdr.e_machine) != (ours.ehdr.class, ours.ehdr.e_machine) {
                return Some(Self::Foreign);
            }
        }
        let go_sections = [".go.buildinfo", ".note.go.buildid"];
        if go_sections.iter().any(|name| matches!(elf.section_header_by_name(name), Ok(Some(_)))) {
            return Some(Self::Go);
        }
        let Some(segment) = elf.segments().iter().find(|segment| segment.p_type == PT_INTERP)
        else {
            return Some(Self::Static);
        };
        let mut loader = vec![0; segment.p_filesz.min(libc::PATH_MAX as u64) as usize];
        file.read_exact_at(&mut loader, segment.p_offset).ok()?;
        let is_musl = String::from_utf8_lossy(&loader).contains("ld-musl");
        Some(if is_musl { Self::Static } else { Self::Dynamic })
    }
}

/// Opening anything but a regular file could wait for ever.
fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    open(script)?.take(HEAD_LENGTH).read_to_end(&mut head).ok()?;
    let line = head.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let word = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?;
    Some(OsStr::from_bytes(word).into())
}

fn gains_privileges(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| {
        file.mode() & libc::S_ISUID != 0 && file.uid() != getuid().as_raw()
            || file.mode() & libc::S_ISGID != 0 && file.gid() != getgid().as_raw()
            || !getuid().is_root() && sys::has_attribute(path, c"security.capability")
    })
}
