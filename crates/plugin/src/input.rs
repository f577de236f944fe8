//! Reads the files that users name on the command line.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use crate::error::Error;

const MAX_MIB: u64 = 128;

/// What messages call the file at `path`.
pub(crate) fn name(path: &Path) -> String {
    if path == "-" {
        "standard input".to_owned()
    } else {
        path.display().to_string()
    }
}

/// Reads the file at `path`, or standard input for `-`.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let read = || {
        let input: Box<dyn Read> = if path == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path)?)
        };
        let mut bytes = Vec::new();
        if input.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes)? as u64 > MAX_MIB << 20 {
            return Err(io::Error::other(format!("it is larger than {MAX_MIB} MiB")));
        }
        Ok(bytes)
    };
    read().map_err(|source| Error::Input {
        file: name(path),
        source,
    })
}
