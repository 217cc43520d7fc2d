//! The error of mapping between a serde type and an entity: why a value does not fit, and at which property.

use std::fmt::{self, Display};

use serde::de::{Expected, Unexpected};

use crate::{Entity, Error};

/// Serde's messages quote stored text, which can be a megabyte long.
const MAX_QUOTED_CHARS: usize = 200;

pub(super) type Mapped<T> = Result<T, MappingError>;

#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub(super) struct MappingError {
    /// As in `.lines[2].price`. It grows at the front while the error travels up.
    path: String,
    problem: String,
    /// The value that was turned down, in serde's words, until its property is known.
    pub(super) culprit: Option<String>,
}

impl MappingError {
    pub(super) fn new(problem: impl Display) -> Self {
        Self { path: String::new(), problem: shortened(problem), culprit: None }
    }

    pub(super) fn in_property(mut self, name: &str) -> Self {
        self.path.insert_str(0, &format!(".{name}"));
        Self { culprit: None, ..self }
    }

    pub(super) fn in_element(mut self, index: usize) -> Self {
        self.path.insert_str(0, &format!("[{index}]"));
        Self { culprit: None, ..self }
    }

    pub(super) fn unreadable(self) -> Self {
        Self { problem: format!("it could not be read back: {}", self.problem), ..self }
    }

    pub(super) fn into_error(self, verb: &str, entity: &Entity) -> Error {
        let (label, problem) = (entity.label(), self.problem);
        Error::Invalid(match self.path.strip_prefix('.') {
            Some(path) => format!("cannot {verb} the property {path:?} of {label}: {problem}"),
            None => format!("cannot {verb} {label}: {problem}"),
        })
    }
}

fn shortened(text: impl Display) -> String {
    let text = text.to_string().replace(char::is_control, " ");
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

impl serde::ser::Error for MappingError {
    fn custom<T: Display>(problem: T) -> Self {
        Self::new(problem)
    }
}

impl serde::de::Error for MappingError {
    fn custom<T: Display>(problem: T) -> Self {
        Self::new(problem)
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let culprit = Found(found).to_string();
        let problem = format!("expected {expected}, found {}", shortened(&culprit));
        Self { path: String::new(), problem, culprit: Some(culprit) }
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn missing_field(name: &'static str) -> Self {
        Self::new("it is missing").in_property(name)
    }
}

/// A stored value, in Datastore's words where serde has others.
pub(super) struct Found<'a>(pub(super) Unexpected<'a>);

impl Display for Found<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Unexpected::Unit => f.write_str("null"),
            Unexpected::Seq => f.write_str("an array"),
            Unexpected::Map => f.write_str("an entity"),
            other => other.fmt(f),
        }
    }
}
