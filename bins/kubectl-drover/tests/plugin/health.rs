//! Tests of `kubectl drover health -f`, which assesses the objects in a file.

use std::io::Write;

use serde_json::{Value, json};

use crate::{PROGRAM, command, drover, run_with_input};

const YAML: &str =
    "apiVersion: v1\nkind: Pod\nmetadata:\n  name: p\nstatus:\n  phase: Failed\n  message: né\n";

fn pod() -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "status": {"phase": "Failed", "message": "né"}})
}

fn results(input: impl AsRef<[u8]>) -> Value {
    let run = drover(&["health", "-f", "-", "-o", "json"], input);
    assert_eq!((run.code, &*run.stderr), (Some(0), ""));
    serde_json::from_str(&run.stdout).unwrap()
}

#[test]
fn common_encodings_and_layouts_are_read() {
    let (two, pod) = (format!("{YAML}---\n{YAML}"), pod());
    let without_kind = json!({"metadata": pod["metadata"], "status": pod["status"]});
    let expected = json!({"kind": "Pod", "name": "p", "status": "Degraded", "message": "né"});
    for input in [
        two.replace('\n', "\r\n"),
        format!("\u{feff}{two}"),
        format!("# first\n---\n---\n{YAML}...\n--- # none\n# here\n---\n{YAML}---\n"),
        format!("{pod}\n{pod:#}"),
        format!("\u{feff}{:#}", json!([pod, pod])).replace("  ", "\t"),
        format!("# a comment\n{pod}\n---\n{YAML}"),
        json!({"apiVersion": "v1", "kind": "List", "items": [pod, {"kind": "List", "items": [pod]}]})
            .to_string(),
        json!({"apiVersion": "v1", "kind": "PodList", "items": [without_kind, without_kind]}).to_string(),
    ] {
        assert_eq!(results(&input), json!([expected, expected]), "{input}");
    }
    let utf16: Vec<_> = format!("\u{feff}{YAML}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(results(utf16), json!([expected]));
    for empty in [
        "",
        "# nothing\n---\n",
        "{apiVersion: v1, kind: List, items: []}",
    ] {
        assert_eq!(results(empty), json!([]));
    }
}

#[test]
fn a_dump_larger_than_the_yaml_readers_default_limit_is_read() {
    assert_eq!(
        results(format!("---\n{YAML}").repeat(1100))
            .as_array()
            .unwrap()
            .len(),
        1100
    );
}

#[test]
fn an_object_without_health_is_still_listed() {
    let input = format!(
        "{{apiVersion: example.com/v1, kind: AllowList, metadata: {{name: 7}}}}\n---\n{YAML}"
    );
    assert_eq!(
        results(&input)[0],
        json!({"kind": "AllowList", "name": "7", "status": null, "message": "it has no status to assess"})
    );
    let table = "KIND        NAME   HEALTH     MESSAGE\nAllowList   7      -          it has no status to assess\nPod         p      Degraded   né\n";
    assert_eq!(drover(&["health", "-f", "-"], input).stdout, table);
}

#[test]
fn an_invalid_file_reports_its_line_and_cause_and_no_results() {
    for (input, line, cause) in [
        (
            format!("{YAML}---\nkind: Pod\nmetadata:\n\tname: p\n"),
            11,
            "tab",
        ),
        (
            "{\n  \"kind\": \"Pod\"\n  \"apiVersion\": \"v1\"\n}".into(),
            3,
            "expected `,`",
        ),
        (
            format!("{YAML}---\n# no kind\napiVersion: v1\n"),
            10,
            "has no kind",
        ),
        (
            format!("{}\n\n{{\"kind\": \"Pod\"}}", pod()),
            3,
            "has no apiVersion",
        ),
        (
            YAML.replace("Pod", "pod"),
            1,
            "the kind \"pod\" must be spelt Pod",
        ),
        (YAML.replace("Pod", "Pod."), 1, "not a valid kind"),
        (YAML.replacen(' ', "\u{a0}", 1), 2, "no-break space"),
        (
            format!("{:#}", pod()).replacen('{', "{ // saved", 1),
            1,
            "a comment must start with #",
        ),
        (
            "kind: List\nitems: [3]".into(),
            1,
            "item 1 of the document is not a Kubernetes object",
        ),
    ] {
        let run = drover(&["health", "-f", "-"], input);
        assert_eq!((run.code, &*run.stdout), (Some(1), ""));
        assert!(
            run.stderr
                .starts_with(&format!("error: standard input: line {line}: "))
                && run.stderr.contains(cause),
            "{run:?}"
        );
    }
    assert!(
        drover(&["health", "-f", "absent.yaml"], "")
            .stderr
            .contains("cannot read absent.yaml: No such file")
    );
}

#[test]
fn a_repeated_key_is_read_as_by_kubectl_with_a_warning() {
    let run = drover(
        &["health", "-f", "-"],
        format!("{YAML}  phase: Succeeded\n"),
    );
    assert!(
        run.stdout.contains("Healthy")
            && run.stderr.starts_with("warning: standard input: line 8: "),
        "{run:?}"
    );
}

#[test]
fn text_from_objects_cannot_control_the_terminal() {
    let text = "a\u{1b}[2J\u{9b}31m\u{7}\u{7f}\r\n\t\u{202e}z";
    let object = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": text}, "status": {"phase": "Failed", "message": text}});
    let is_sanitized =
        |shown: &str| !shown.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}');

    // Force colour, as on a terminal, so that no escape sequences are stripped from the output.
    let table = run_with_input(
        command(PROGRAM, &["health", "-f", "-"]).env("CLICOLOR_FORCE", "1"),
        object.to_string().as_bytes(),
    )
    .stdout;
    let uncoloured = table.replace("\u{1b}[31mDegraded\u{1b}[0m", "");
    assert!(
        uncoloured != table && is_sanitized(&uncoloured) && table.lines().count() == 2,
        "{table:?}"
    );

    assert!(is_sanitized(
        &drover(&["health", "-f", "-", "-ojson"], object.to_string()).stdout
    ));
    assert_eq!(results(object.to_string())[0]["message"], text);
    let warning = drover(
        &["health", "-f", "-"],
        format!("{YAML}\"\\e[2J\": 1\n\"\\e[2J\": 2\n"),
    )
    .stderr;
    assert!(
        warning.contains("[2J") && is_sanitized(&warning),
        "{warning:?}"
    );
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    let mut child = command(PROGRAM, &["health", "-f", "-"]).spawn().unwrap();
    drop(child.stdout.take());
    child
        .stdin
        .take()
        .unwrap()
        .write_all(YAML.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn yaml_output_has_the_same_data_as_json_and_no_control_character() {
    for name in ["plain", "no", "a: b\n", "\u{1b}[2J", "left\u{202e}right"] {
        let manifest =
            serde_json::json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}});
        let [json, yaml] = ["json", "yaml"].map(|format| {
            drover(&["health", "-f", "-", "-o", format], manifest.to_string()).stdout
        });
        let parse = |text| serde_saphyr::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(
            (parse(&yaml), &parse(&json)[0]["name"]),
            (parse(&json), &name.into())
        );
        assert!(!yaml.contains(['\u{1b}', '\u{202e}']), "{yaml:?}");
        assert!(
            name != "plain" || yaml.starts_with("- kind: Pod\n"),
            "{yaml}"
        );
    }
}

#[test]
fn a_manifest_that_has_not_been_applied_gets_the_reason_for_no_verdict() {
    let set = "{apiVersion: apps.kusionstack.io/v1alpha1, kind: CollaSet, metadata: {name: web}}";
    let run = drover(&["health", "-f", "-"], set);
    assert!(
        run.stdout
            .contains("it has no status, which its controller writes once it is applied"),
        "{run:?}"
    );
}
