//! The log that a command is given.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use memres_trace::{ReadError, ReadOptions, Trace};
use same_file::Handle;

use crate::error::{Error, Result};
use crate::output;

#[derive(clap::Args)]
pub struct Input {
    /// A CSV log of memres or RMM, or a PyTorch memory snapshot, plain or gzipped; - for standard input
    #[arg(value_name = "TRACE")]
    pub path: PathBuf,
    /// The device of a PyTorch snapshot to read [default: the one with the longest history]
    #[arg(long, value_name = "N")]
    pub snapshot_device: Option<usize>,
}

impl Input {
    /// Reads the log, and remarks on what it lacks.
    pub fn read(&self) -> Result<Trace> {
        let trace = self
            .read_with(&ReadOptions { device: self.snapshot_device, ..ReadOptions::default() })
            .map_err(|cause| Error::Read { name: self.name(), cause })?;
        for note in trace.irregularities().notes() {
            output::remark(format_args!("note: {note}"));
        }
        if trace.events() == 0 {
            output::remark(format_args!("note: The log has no allocation. Of a snapshot, only device memory is read."));
        }
        Ok(trace)
    }

    pub fn name(&self) -> String {
        if self.is_stdin() {
            "standard input".into()
        } else {
            self.path.to_string_lossy().replace(char::is_control, " ")
        }
    }

    pub fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }

    /// Keeps loggers from replacing the log, which they do to no file that is locked. A stack that recorded the log is
    /// likely to be still in the environment when it is replayed.
    pub fn protect(&self) -> Option<File> {
        self.handle()?.as_file().try_clone().ok().filter(|file| file.try_lock_shared().is_ok())
    }

    pub fn is_at(&self, path: &Path) -> bool {
        path.is_file() && self.handle().is_some_and(|own| Handle::from_path(path).is_ok_and(|other| own == other))
    }

    fn handle(&self) -> Option<Handle> {
        // Opening a named pipe again would wait for a writer.
        if self.is_stdin() {
            Handle::stdin().ok()
        } else {
            self.path.is_file().then(|| Handle::from_path(&self.path).ok())?
        }
    }

    fn read_with(&self, options: &ReadOptions) -> Result<Trace, ReadError> {
        // No bar: the length is unknown, and the program that writes to the pipe may be using the terminal.
        if self.is_stdin() {
            return options.read(io::stdin().lock());
        }
        let file = options.open(&self.path)?;
        options.read(output::progress(file.metadata()?.len(), format!("reading {}", self.name())).wrap_read(file))
    }
}
