//! Groups of nodes, each of which becomes one launch or a short fixed run of them.

use crate::id::{DeviceId, NodeId};
use crate::primitive::lowering::Read;
use crate::tape::Domain;

/// What the passes hand to each other, and at last to the emitter.
#[derive(Debug)]
pub(super) enum Unit {
    Rows(Rows),
    Products(Products),
    /// Any other node with a kernel of its own.
    Single(NodeId),
}

/// Row-wise nodes that become one row program.
#[derive(Debug)]
pub(super) struct Rows {
    pub domain: Domain,
    pub device: DeviceId,
    pub members: Vec<NodeId>,
    /// Values from elsewhere that it only stores in another type.
    pub copies: Vec<Read>,
}

/// The nodes of one matmul.
#[derive(Debug)]
pub(super) struct Products {
    /// `Linear` nodes with the same input.
    pub parts: Vec<NodeId>,
    pub prologue: Option<Rows>,
    pub epilogue: Vec<NodeId>,
    pub sequel: Option<Rows>,
}

impl Products {
    pub fn new(part: NodeId) -> Self {
        Self { parts: vec![part], prologue: None, epilogue: Vec::new(), sequel: None }
    }

    pub fn nodes_before_sequel(&self) -> Vec<NodeId> {
        let before = self.prologue.iter().flat_map(|rows| &rows.members);
        before.chain(&self.parts).chain(&self.epilogue).copied().collect()
    }
}

impl Rows {
    pub fn new(domain: Domain, device: DeviceId) -> Self {
        Self { domain, device, members: Vec::new(), copies: Vec::new() }
    }
}

impl Unit {
    pub fn nodes(&self) -> Vec<NodeId> {
        match self {
            Unit::Rows(rows) => rows.members.clone(),
            Unit::Products(products) => {
                let after = products.sequel.iter().flat_map(|rows| &rows.members);
                products.nodes_before_sequel().into_iter().chain(after.copied()).collect()
            }
            Unit::Single(node) => vec![*node],
        }
    }
}
