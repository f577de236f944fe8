//! Reads the output of a task, and limits the size of its log files.
//!
//! A task writes straight to its log files, so that it outlives the executor. A file that has grown too large is
//! therefore copied and truncated, as logrotate's `copytruncate` does.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    time::Duration,
};

use crate::{api::Output, store::TaskDirectory};

pub(crate) const LOGS: [&str; 2] = ["stdout.log", "stderr.log"];
pub(crate) const RESULT_FILE: &str = "result";
/// How often the sizes are checked while a task has processes.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_LOG_BYTES: u64 = 8 << 20;
/// A rotation copies this much of the file's end, and then as much as the second number of what the task has
/// written meanwhile. The second copy is short, so that little is written between it and the truncation.
const KEPT_BYTES: [u64; 2] = [4 << 20, 64 << 10];

fn rotated(log: &str) -> String {
    format!("{log}.1")
}

/// Moves the end of each oversized log file to `<name>.1`, and empties the file.
pub(crate) fn rotate_logs(directory: &TaskDirectory) -> io::Result<()> {
    for name in LOGS {
        let Some(mut log) = directory.open_untrusted(name, File::options().read(true).write(true))
        else {
            continue;
        };
        if log.metadata()?.len() <= MAX_LOG_BYTES {
            continue;
        }
        let copy = directory.open_untrusted(
            &rotated(name),
            File::options().create(true).write(true).truncate(true),
        );
        // The log is truncated even if the copy fails, because a full disk is the likely cause.
        let copied = copy.map_or(Ok(()), |mut copy| {
            KEPT_BYTES
                .into_iter()
                .try_for_each(|bytes| copy_end(&mut log, bytes, &mut copy))
        });
        log.set_len(0).and(copied)?;
    }
    Ok(())
}

/// Copies the last `bytes` of `file`, as far as they come after its current position.
fn copy_end(file: &mut File, bytes: u64, to: &mut impl io::Write) -> io::Result<()> {
    let start = file
        .metadata()?
        .len()
        .saturating_sub(bytes)
        .max(file.stream_position()?);
    file.seek(SeekFrom::Start(start))?;
    io::copy(&mut file.take(bytes), to).map(drop)
}

/// Reads the output of a task that has ended. A file that cannot be read counts as empty.
pub(crate) fn collect(directory: &TaskDirectory, limit: u16, duration: Duration) -> Output {
    let open = |name: &str| directory.open_untrusted(name, File::options().read(true));
    let [stdout, stderr] = LOGS.map(|name| {
        let mut bytes = Vec::new();
        for mut file in [open(&rotated(name)), open(name)].into_iter().flatten() {
            let _ = copy_end(&mut file, limit.into(), &mut bytes);
        }
        let text = String::from_utf8_lossy(&bytes);
        text[text.ceil_char_boundary(text.len().saturating_sub(limit.into()))..].to_owned()
    });
    let result = open(RESULT_FILE).map(|file| {
        let mut bytes = Vec::new();
        let _ = file.take(u64::from(limit) + 1).read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    });
    let result_too_large = result.as_ref().is_some_and(|it| it.len() > limit.into());
    Output {
        milliseconds: duration.as_millis().try_into().unwrap_or(u64::MAX),
        stdout,
        stderr,
        result: result.filter(|_| !result_too_large),
        result_too_large,
    }
}
