//! Makes text from servers and libraries safe to show in an error.

/// Long enough for the messages in which Google links to the remedy.
const MAX_QUOTED_CHARS: usize = 400;

/// An error and those beneath it, fit to print.
pub(super) fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    printable(&text)
}

/// Another party's text on one line, cut short, and with nothing that a terminal would act on.
pub(super) fn printable(text: &str) -> String {
    let mut characters = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let mut line = String::new();
    for character in characters.by_ref().take(MAX_QUOTED_CHARS) {
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line + characters.next().map_or("", |_| "...")
}
