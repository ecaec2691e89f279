//! The `drafter` field of a program.

use super::Call;
use super::expr::Expr;
use super::read::Reader;
use super::tree::{Tree, TreeKind};

/// The `drafter` field, as it was written.
#[derive(Debug)]
pub(crate) struct DrafterPart {
    /// What runs with the target, on its rows.
    pub follow: Vec<Call>,
    pub drafts: DraftsPart,
    /// Whether its tensors are in the target's checkpoint.
    pub inside: bool,
}

/// Its `drafts`, before the expressions are evaluated.
#[derive(Debug)]
pub(crate) enum DraftsPart {
    Chain { advance: Expr, first_key: Option<Expr> },
    Block { size: Expr, fill: Expr },
}

impl DraftsPart {
    pub fn expressions(&self) -> impl Iterator<Item = &Expr> {
        let all = match self {
            Self::Chain { advance, first_key } => [Some(advance), first_key.as_ref()],
            Self::Block { size, fill } => [Some(size), Some(fill)],
        };
        all.into_iter().flatten()
    }
}

impl Reader<'_> {
    pub(super) fn drafter(&mut self, tree: &Tree) -> Option<DrafterPart> {
        let fields = self.fields(tree, &["follow", "drafts"], &["inside"])?;
        let follow = self.calls(fields["follow"]);
        let drafts = self.drafts(fields["drafts"]);
        let inside = fields.get("inside").map_or(Some(false), |inside| self.flag(inside))?;
        Some(DrafterPart { follow, drafts: drafts?, inside })
    }

    fn drafts(&mut self, tree: &Tree) -> Option<DraftsPart> {
        match &tree.kind {
            TreeKind::Record(record) if record.name.text == "Chain" => {
                let fields = self.fields(tree, &["advance"], &["first_key"])?;
                let first_key = fields.get("first_key").and_then(|first| self.expression(first));
                Some(DraftsPart::Chain { advance: self.expression(fields["advance"])?, first_key })
            }
            TreeKind::Record(record) if record.name.text == "Block" => {
                let fields = self.fields(tree, &["size", "fill"], &[])?;
                Some(DraftsPart::Block {
                    size: self.expression(fields["size"])?,
                    fill: self.expression(fields["fill"])?,
                })
            }
            _ => self.mismatch(tree, "`Chain(..)` or `Block(..)`"),
        }
    }
}
