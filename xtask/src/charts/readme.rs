//! Writes a chart's README, whose table of values comes from the comments in `values.yaml`.

use anyhow::{Result, ensure};
use drover_e2e::Json;
use serde_json::Value;

/// `metadata` is the chart's `Chart.yaml`, and `values` is the text of its `values.yaml`.
pub(super) fn of_chart(metadata: &Value, values: &str) -> Result<String> {
    let [name, description, kubernetes] =
        ["/name", "/description", "/kubeVersion"].map(|field| metadata.text(field));
    let table = table(values)?;
    Ok(format!(
        "# {name}

{description}. This chart installs that controller of Drover, with its CRDs and permissions.
It needs Helm 3 or 4, and Kubernetes `{kubernetes}`.

From Drover's source, push the images to your registry and install the chart:

```sh
cargo xtask images --push $REGISTRY
helm install {name} charts/{name} \\
  --namespace drover-system --create-namespace --set image.registry=$REGISTRY --wait
```

Uninstalling the chart leaves the CRDs, and so your objects and their pods. In the source, `docs/install.md`
covers GitOps, and `docs/production.md` covers upgrades and monitoring.

## Values

| Value | Default | Meaning |
|---|---|---|
{table}"
    ))
}

/// Returns a row for each value that has a comment, and fails if a value has none of its own and none
/// above it.
pub(crate) fn table(values: &str) -> Result<String> {
    let defaults: Value = serde_saphyr::from_str(values)?;
    // The keys that lead to the current line, and whether each has a comment.
    let mut path: Vec<(&str, bool)> = Vec::new();
    let (mut comment, mut rows) = (Vec::new(), String::new());
    let mut lines = values.lines().peekable();
    while let Some(line) = lines.next() {
        let text = line.trim_start();
        if let Some(sentence) = text.strip_prefix("# ") {
            comment.push(sentence);
            continue;
        }
        let Some((key, value)) = text.split_once(':').filter(|_| !text.starts_with('-')) else {
            continue;
        };
        path.truncate((line.len() - text.len()) / 2);
        path.push((key, !comment.is_empty()));
        let keys: Vec<_> = path.iter().map(|(key, _)| *key).collect();
        let name = keys.join(".");
        let is_explained = path.iter().any(|(_, has_comment)| *has_comment);
        ensure!(
            is_explained || value.is_empty(),
            "the value {name} has no comment"
        );
        if !comment.is_empty() {
            let has_rows_below = lines.peek().is_some_and(|next| next.starts_with("  #"));
            let default = if value.is_empty() && has_rows_below {
                String::new()
            } else {
                format!("`{}`", defaults.at(&format!("/{}", keys.join("/"))))
            };
            let meaning = comment.join(" ").replace('<', "\\<");
            rows += &format!("| `{name}` | {default} | {meaning} |\n");
            comment.clear();
        }
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_comment_gives_a_row() {
        let values = "# A group.\na:\n  # One\n  # <line>.\n  b: 1\n\n# A map.\nc:\n  d: [x]\n# A list.\ne:\n  - {f: 2}\n";
        assert_eq!(
            table(values).unwrap(),
            "| `a` |  | A group. |\n| `a.b` | `1` | One \\<line>. |\n\
             | `c` | `{\"d\":[\"x\"]}` | A map. |\n| `e` | `[{\"f\":2}]` | A list. |\n"
        );
    }

    #[test]
    fn a_value_without_a_comment_is_an_error() {
        let error = table("a:\n  # Explained.\n  b: 1\n  c: 2\n").unwrap_err();
        assert_eq!(error.to_string(), "the value a.c has no comment");
    }
}
