//! The broker's journal folder beside the socket, whose parent may be writable by other users.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use ibcm_broker::Server;

use crate::settings;

#[test]
fn the_journal_is_closed_to_other_users() {
    let home = tempfile::tempdir().unwrap();
    let _server = Server::open(settings(), &home.path().join("socket"), None).unwrap();
    let journal = fs::metadata(home.path().join("socket.claims/journal")).unwrap();
    assert_eq!(journal.mode() & 0o777, 0o600);
}

#[test]
fn no_link_is_followed() {
    for link in ["socket.claims/journal.new", "socket.claims/journal", "socket.claims"] {
        let home = tempfile::tempdir().unwrap();
        let (link, notes) = (home.path().join(link), home.path().join("other/journal"));
        [&link, &notes].iter().for_each(|it| fs::create_dir_all(it.parent().unwrap()).unwrap());
        fs::write(&notes, "precious").unwrap();
        let is_folder = link.ends_with("socket.claims");
        symlink(if is_folder { notes.parent().unwrap() } else { &notes }, link).unwrap();
        let refusal = Server::open(settings(), &home.path().join("socket"), None).err().unwrap();
        assert!(refusal.to_string().contains("is a link"), "{refusal}");
        assert_eq!(fs::read(notes).unwrap(), b"precious");
    }
}

#[test]
#[ignore = "needs root"]
fn a_folder_of_another_user_is_refused() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("socket.claims");
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::chown(folder, Some(65534), None).unwrap();
    let refusal = Server::open(settings(), &home.path().join("socket"), None).err().unwrap();
    assert!(refusal.to_string().contains("belongs to user 65534"), "{refusal}");
}
