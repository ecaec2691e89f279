//! The graph's text, which `hipc tape --graph` prints.

use crate::common::{compile, edited};

#[test]
fn it_has_a_line_for_each_node() {
    let graph = compile(&edited(&[("count: 3", "count: 1")])).unwrap();
    insta::assert_snapshot!(graph.text());
}
