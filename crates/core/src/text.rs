//! Formats text for a status or an event.

/// Truncates `text` to at most `limit` bytes. Truncated text ends with `...`.
///
/// ```
/// assert_eq!(drover_core::text::shorten("image not found", 8), "image...");
/// ```
pub fn shorten(text: &str, limit: usize) -> String {
    const ELLIPSIS: &str = "...";
    if text.len() <= limit {
        return text.to_owned();
    }
    let kept = &text[..text.floor_char_boundary(limit.saturating_sub(ELLIPSIS.len()))];
    format!("{kept}{}", &ELLIPSIS[..limit.min(ELLIPSIS.len())])
}

/// Formats an error and its sources on one line. A source that an earlier message already quotes is
/// left out.
pub fn error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = String::new();
    let mut next = Some(error);
    while let Some(error) = next {
        next = error.source();
        let message = match error.downcast_ref::<kube::Error>() {
            // kube formats an API error as a debug dump, so use only the API server's message.
            Some(kube::Error::Api(status)) => {
                next = None;
                status.message.clone()
            }
            Some(kube::Error::Service(_) | kube::Error::HyperError(_)) => continue,
            _ => error.to_string(),
        };
        if !line.contains(&message) {
            line += if line.is_empty() { "" } else { ": " };
            line += &message;
        }
    }
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncation_never_splits_a_character_or_exceeds_the_limit() {
        for limit in 0..12 {
            assert!(shorten("ééééé€€", limit).len() <= limit);
        }
        assert_eq!(shorten("éééé", 6), "é...");
        assert_eq!(shorten("éééé", 8), "éééé");
    }

    #[test]
    fn an_api_error_is_its_message_on_one_line() {
        let status = kube::core::Status::failure("quota\nexceeded", "Forbidden");
        assert_eq!(
            error_chain(&kube::Error::Api(status.boxed())),
            "quota exceeded"
        );
    }
}
