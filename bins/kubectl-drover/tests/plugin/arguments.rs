//! Tests of invalid command lines and of shell completion.

use crate::{PROGRAM, command, drover, run_with_input};

#[test]
fn a_bad_command_line_is_rejected_before_connecting() {
    for (line, code, cause) in [
        (
            "status deployment/web",
            1,
            "unknown kind \"deployment\"; the kinds are batchsandbox, pool",
        ),
        (
            "pause pool/p",
            1,
            "cannot pause pool/p: that works only on a batchsandbox or a collaset or a radixbatch",
        ),
        (
            "restart pool p --failed",
            1,
            "cannot restart pool/p: that works only on a batchsandbox or a collaset or a radixbatch",
        ),
        ("wait pool", 1, "a name is needed, as in pool/NAME"),
        ("wait pool/a pool/b", 1, "expected one object"),
        ("wait pool/a,metadata.name=b", 1, "is not a valid name"),
        ("stop -A rb/b", 1, "--all-namespaces is only for lists"),
        ("wait pool/a --timeout=5", 2, "a duration such as 90s"),
        ("wait pool/a --timeout=-5s", 2, "a duration such as 90s"),
        ("status -o wide", 2, "possible values: json, yaml"),
        ("status -o csv", 1, "-o csv is only for results"),
        (
            "results pool/p",
            1,
            "results works only on a batchsandbox or a radixbatch",
        ),
        ("logs rb/b", 1, "need --job or --failed"),
        (
            "logs rb/b --index 1",
            1,
            "--index works only on a batchsandbox",
        ),
        ("logs s --job j", 1, "--job works only on a radixbatch"),
        (
            "exec pool/p -- true",
            1,
            "exec works only on a batchsandbox",
        ),
        ("exec s -o json -- true", 1, "exec prints only text"),
        ("exec s", 2, "<COMMAND>"),
        ("cp a b", 1, "exactly one of the two paths"),
        ("cp s:/a t:/b", 1, "exactly one of the two paths"),
        ("cp a S:/b", 1, "\"S\" is not a valid name"),
        ("fork s t --replicas 0", 2, "--replicas"),
        (
            "run --image i --from rows.xlsx",
            1,
            "give --format csv, jsonl or text",
        ),
        ("status", 1, "cannot load the kubeconfig"),
    ] {
        let run = drover(&line.split(' ').collect::<Vec<_>>(), "");
        assert!(
            run.code == Some(code) && run.stderr.contains(cause) && run.stdout.is_empty(),
            "{line}: {run:?}"
        );
    }
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let script = drover(&["completion", "bash"], "").stdout;
    let queries = r#"
        complete=$(complete -p kubectl-drover); complete=${complete#*-F }; complete=${complete%% *}
        COMP_WORDS=(kubectl-drover pa) COMP_CWORD=1; $complete kubectl-drover pa kubectl-drover; echo $COMPREPLY
        COMP_WORDS=(kubectl-drover restart --f) COMP_CWORD=2; $complete kubectl-drover --f restart; echo $COMPREPLY
    "#;
    let run = run_with_input(
        &mut command("bash", &["--norc"]),
        (script + queries).as_bytes(),
    );
    assert_eq!(run.stdout, "pause\n--failed\n", "{run:?}");
}

#[cfg(unix)]
#[test]
fn the_binary_completes_for_kubectl_when_run_as_kubectl_complete_drover() {
    let directory = tempfile::tempdir().unwrap();
    let link = directory.path().join("kubectl_complete-drover");
    std::os::unix::fs::symlink(PROGRAM, &link).unwrap();
    // The last line of the output is a directive for the shell: 0 completes file names, 4 does not,
    // and 6 also adds no space.
    for (line, expected) in [
        ("res", "results\nresume\nrestart\n:4\n"),
        ("-n x pause ", "batchsandbox/\ncollaset/\nradixbatch/\n:6\n"),
        ("restart rb/b --f", "--failed\n:4\n"),
        ("status -o ", "json\nyaml\ncsv\n:4\n"),
        ("health -f ", ":0\n"),
        ("status --client-key ", ":0\n"),
        ("completion z", "zsh\n:4\n"),
        ("wait pool/", ":4\n"),
    ] {
        let run = run_with_input(
            &mut command(link.to_str().unwrap(), &line.split(' ').collect::<Vec<_>>()),
            b"",
        );
        assert_eq!((&*run.stdout, &*run.stderr), (expected, ""), "{line}");
    }
}
