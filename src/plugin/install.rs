//! Puts this binary where vcluster looks for plugins. The image has no `cp`.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

/// A file beside the plugin, which switches the fallback on.
const FALLBACK_SWITCH: &str = "fallback";

pub fn has_fallback() -> bool {
    std::env::current_exe().is_ok_and(|plugin| plugin.with_file_name(FALLBACK_SWITCH).exists())
}

/// vcluster starts a plugin from each directory beside ours. False if those directories cannot be listed.
pub fn is_only_plugin() -> bool {
    let siblings = || fs::read_dir(std::env::current_exe().ok()?.parent()?.parent()?).ok();
    siblings().is_some_and(|siblings| siblings.count() == 1)
}

/// Renames the copy into place, so that vcluster never starts a partial copy, and a running plugin can be replaced.
pub fn install(directory: &Path, fallback: bool) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut copy = tempfile::NamedTempFile::new_in(directory)?;
    io::copy(&mut File::open(std::env::current_exe()?)?, &mut copy)?;
    // vcluster may run as another user than the init container.
    copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
    copy.persist(directory.join("plugin"))?;
    let switch = directory.join(FALLBACK_SWITCH);
    match (fallback, switch.exists()) {
        (true, false) => File::create(switch).map(drop),
        (false, true) => fs::remove_file(switch),
        _ => Ok(()),
    }
}
