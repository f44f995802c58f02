//! Tables in the style of kubectl's.

use std::io::{self, Write};

use tabwriter::TabWriter;

/// Cells must have passed through `printable`, which leaves no tab or line break.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<String> {
    let mut table = TabWriter::new(Vec::new()).padding(3);
    writeln!(table, "{}", header.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", row.join("\t"))?;
    }
    let bytes = table.into_inner().map_err(|_| io::Error::other("cannot lay out a table"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
