//! Where a client's entities are: its project, database and namespace.

/// What people call the database that the API calls `""`.
pub(crate) const DEFAULT_DATABASE: &str = "(default)";

/// The client's own project, database and namespace, as the API spells them.
#[derive(Clone, Debug)]
pub(crate) struct Partition {
    pub(crate) project: String,
    pub(crate) database: String,
    pub(crate) namespace: String,
    /// An emulator needs negative zero spelled its own way, and has errors of its own.
    pub(super) on_emulator: bool,
}

impl Partition {
    pub(crate) fn new(project: &str, database: &str, namespace: &str) -> Self {
        let [project, database, namespace] = [project, database, namespace].map(str::to_owned);
        Self { project, database, namespace, on_emulator: false }
    }

    pub(crate) fn database_label(&self) -> &str {
        if self.database.is_empty() { DEFAULT_DATABASE } else { &self.database }
    }
}
