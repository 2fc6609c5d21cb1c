//! Predicts whether rdma-core is going to load ib_cm, so that the broker can leave the CM class to
//! it.
//!
//! rdma-core loads its modules when a device appears, which may be after the broker has seen that
//! device. ib_cm then permanently skips each port whose class is taken, and the host's own RDMA
//! services fail there.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

const LISTS: &str = "/etc/rdma/modules";

/// The modules in a folder of files as modules-load.d(5) describes them.
fn listed_in(folder: &Path) -> Vec<String> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = files.filter(|file| file.extension().is_some_and(|it| it == "conf"));
    let bytes: Vec<_> = files.filter_map(|file| fs::read(file).ok()).collect();
    let text = String::from_utf8_lossy(&bytes.join(&b'\n')).into_owned();
    let names =
        text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with(['#', ';']));
    names.map(str::to_owned).collect()
}

/// Whether the output of `modprobe --show-depends` loads ib_cm. If the module is blocked, its step
/// is `install /bin/false`.
fn loads_ib_cm(steps: &str) -> bool {
    steps.split(|it: char| !it.is_alphanumeric() && it != '_').any(|word| word == "ib_cm")
}

/// Whether a module that rdma-core lists needs ib_cm. This asks modprobe, since only that knows
/// every alias, dependency and configuration file.
pub fn would_load_ib_cm() -> bool {
    let modules = listed_in(Path::new(LISTS));
    !modules.is_empty() && {
        let mut modprobe = Command::new("modprobe");
        modprobe.args(["--show-depends", "--use-blacklist", "--all", "--"]).args(modules);
        match modprobe.stdin(Stdio::null()).output() {
            Ok(output) => loads_ib_cm(&String::from_utf8_lossy(&output.stdout)),
            Err(cause) => {
                tracing::warn!("{LISTS} may need ib_cm, and modprobe does not run: {cause}");
                true
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_systemd_reads_them() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(
            folder.path().join("rdma.conf"),
            b"# \xe9 ib_iser\r\n\r\n ;ib_srp\n\trdma_ucm \r\nib_umad",
        )
        .unwrap();
        fs::write(folder.path().join("rdma.conf.dpkg-old"), "ib_ipoib").unwrap();
        assert_eq!(listed_in(folder.path()), ["rdma_ucm", "ib_umad"]);
        assert!(listed_in(&folder.path().join("absent")).is_empty());
    }

    #[test]
    fn only_a_step_that_loads_it_counts() {
        for steps in [
            "insmod /lib/core/ib_cm.ko.xz \n",
            "builtin ib_cm\n",
            "install modprobe -i ib_cm && true",
        ] {
            assert!(loads_ib_cm(steps), "{steps}");
        }
        assert!(!loads_ib_cm("insmod /lib/iw_cm.ko\ninstall /bin/false \ninsmod /lib/rdma_cm.ko"));
    }
}
