//! Parses label selectors as kubectl's `-l` takes them. kube can print one, but not read one.

use std::collections::BTreeSet;

use kube::core::{Expression, Selector};

/// Parses a label selector such as `tier in (x,y),!legacy`.
pub fn parse(text: &str) -> Result<Selector, String> {
    let mut in_set = false;
    let between_terms = |c: char| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    };
    if text.trim().is_empty() {
        return Ok(Selector::default());
    }
    text.split(between_terms)
        .map(str::trim)
        .map(|term| expression(term).ok_or_else(|| format!("{term:?} is not a label requirement")))
        .collect()
}

fn expression(term: &str) -> Option<Expression> {
    if let Some((left, values)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let values = values
            .split(',')
            .map(value)
            .collect::<Option<BTreeSet<_>>>()?;
        return match left.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "in"] => Some(Expression::In(key(name)?, values)),
            [name, "notin"] => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((left, right)) = term.split_once("!=") {
        return Some(Expression::NotEqual(key(left)?, value(right)?));
    }
    if let Some((left, right)) = term.split_once("==").or_else(|| term.split_once('=')) {
        return Some(Expression::Equal(key(left)?, value(right)?));
    }
    match term.strip_prefix('!') {
        Some(absent) => Some(Expression::DoesNotExist(key(absent)?)),
        None => Some(Expression::Exists(key(term)?)),
    }
}

fn key(text: &str) -> Option<String> {
    let key = text.trim();
    key.splitn(2, '/')
        .all(|part| !part.is_empty() && is_word(part))
        .then(|| key.to_owned())
}

fn value(text: &str) -> Option<String> {
    is_word(text.trim()).then(|| text.trim().to_owned())
}

fn is_word(text: &str) -> bool {
    text.chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_is_read() {
        let selector = parse("a=1, b==2,c != 3,x.io/d in (4, 5),e notin (6),f,!g,h=").unwrap();
        assert_eq!(
            selector.to_string(),
            "a=1,b=2,c!=3,x.io/d in (4,5),e notin (6),f,!g,h="
        );
        assert!(parse(" ").unwrap().selects_all());
    }

    #[test]
    fn a_malformed_term_is_quoted() {
        for bad in ["a=1=2", "a in (1", "a within (1)", "=1", "a b", "a>1", ""] {
            assert_eq!(
                parse(&format!("ok,{bad}")).unwrap_err(),
                format!("{bad:?} is not a label requirement")
            );
        }
    }
}
