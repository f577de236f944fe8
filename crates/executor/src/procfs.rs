//! Reads information about processes from /proc.

use std::{fs, path::Path};

/// The fields of `/proc/<pid>/stat` that the executor uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stat {
    pub(crate) pid: i32,
    pub(crate) parent: i32,
    pub(crate) group: i32,
    pub(crate) session: i32,
    /// The start time, in clock ticks since boot.
    pub(crate) started: u64,
    pub(crate) zombie: bool,
}

pub(crate) fn stat(pid: i32) -> Option<Stat> {
    parse(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?)
}

/// Returns the executor's own process.
pub(crate) fn current_process() -> Option<Stat> {
    stat(std::process::id().try_into().ok()?)
}

fn parse(pid: i32, line: &[u8]) -> Option<Stat> {
    // The command name, which ends at the last parenthesis, may contain any byte.
    let after_name = line.rsplit(|byte| *byte == b')').next()?;
    let fields: Vec<_> = str::from_utf8(after_name)
        .ok()?
        .split_ascii_whitespace()
        .collect();
    // The fields start at the third field of proc(5), so index 0 is the state.
    let threads: u32 = fields.get(17)?.parse().ok()?;
    Some(Stat {
        pid,
        parent: fields.get(1)?.parse().ok()?,
        group: fields.get(2)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        started: fields.get(19)?.parse().ok()?,
        // A process whose main thread has exited shows as a zombie while its other threads run.
        zombie: matches!(*fields.first()?, "Z" | "X") && threads <= 1,
    })
}

pub(crate) fn processes() -> impl Iterator<Item = Stat> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| stat(entry.file_name().to_str()?.parse().ok()?))
}

/// Whether /proc belongs to this PID namespace, so that its PIDs are those that `kill` takes.
pub(crate) fn matches_pid_namespace() -> bool {
    fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()))
}

/// Identifies the boot and the PID namespace. Outside them, the same PID refers to a different
/// process.
pub(crate) fn pid_space() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    // Include the start time of PID 1, because a restarted container often gets the same namespace
    // number as before.
    let init = stat(1).map_or(0, |init| init.started);
    format!("{} {} {init}", boot.trim(), namespace.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(state: &str, threads: u32) -> Vec<u8> {
        let fields = format!(") {state} 2 3 4 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 555 0 0\n");
        [b"9 (a) Z \xff", fields.as_bytes()].concat()
    }

    #[test]
    fn a_command_name_is_not_parsed_as_fields() {
        let expected = Stat {
            pid: 9,
            parent: 2,
            group: 3,
            session: 4,
            started: 555,
            zombie: false,
        };
        assert_eq!(parse(9, &line("S", 1)), Some(expected));
    }

    #[test]
    fn a_process_with_running_threads_is_not_a_zombie() {
        assert!(parse(9, &line("Z", 1)).unwrap().zombie);
        assert!(!parse(9, &line("Z", 2)).unwrap().zombie);
    }
}
