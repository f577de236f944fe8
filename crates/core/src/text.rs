//! Text that goes into a status or an event.

/// Cuts `text` to at most `limit` bytes, ending a cut with `...`.
///
/// ```
/// assert_eq!(drover_core::text::shorten("image not found", 8), "image...");
/// ```
pub fn shorten(text: &str, limit: usize) -> String {
    const MARK: &str = "...";
    if text.len() <= limit {
        return text.to_owned();
    }
    let kept = &text[..text.floor_char_boundary(limit.saturating_sub(MARK.len()))];
    format!("{kept}{}", &MARK[..limit.min(MARK.len())])
}

/// An error and its causes on one line, without those that a message already quotes.
pub fn error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = String::new();
    let mut next = Some(error);
    while let Some(error) = next {
        next = error.source();
        let message = match error.downcast_ref::<kube::Error>() {
            // kube's own text for an answer of the API server is a debug dump.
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
    fn a_cut_never_splits_a_character_or_passes_the_limit() {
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
