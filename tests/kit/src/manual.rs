//! The project's Markdown pages, for the tests that follow their links and run their commands.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// What the tests need of one page.
#[derive(Default)]
pub struct Page {
    /// Where it is.
    pub path: PathBuf,
    /// The anchor of each heading, as GitHub makes it.
    pub anchors: Vec<String>,
    /// Where its links and images lead.
    pub links: Vec<String>,
    /// The label and the text of each block of code.
    pub blocks: Vec<(String, String)>,
}

/// The top of the repository.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

/// The pages at the top of the repository and in `docs`, and those about the tests.
pub fn pages() -> Vec<Page> {
    let entries = [root(), root().join("docs"), root().join("tests"), root().join("tests/sim")]
        .into_iter()
        .flat_map(|it| fs::read_dir(it).unwrap());
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|it| it == "md"));
    paths.sort();
    paths.into_iter().map(read).collect()
}

/// The text of every block with this label. There must be one.
pub fn blocks(label: &str) -> Vec<String> {
    let all = pages().into_iter().flat_map(|page| page.blocks);
    let found: Vec<_> = all.filter(|(it, _)| it == label).map(|(_, text)| text).collect();
    assert!(!found.is_empty(), "no block is labelled {label:?}");
    found
}

fn read(path: PathBuf) -> Page {
    let source = fs::read_to_string(&path).unwrap();
    let (mut page, mut text, mut label) =
        (Page { path, ..Page::default() }, String::new(), String::new());
    for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                page.links.push(dest_url.to_string());
            }
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Start(Tag::CodeBlock(kind)) => {
                text.clear();
                label =
                    if let CodeBlockKind::Fenced(it) = kind { it.to_string() } else { "".into() };
            }
            Event::Text(piece) | Event::Code(piece) => text.push_str(&piece),
            Event::End(TagEnd::Heading(_)) => {
                text.retain(|it| it.is_alphanumeric() || " -_".contains(it));
                page.anchors.push(text.to_lowercase().replace(' ', "-"));
            }
            Event::End(TagEnd::CodeBlock) => page.blocks.push((label.clone(), text.clone())),
            _ => {}
        }
    }
    page
}
