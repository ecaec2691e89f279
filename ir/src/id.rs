//! One small index type for each table.

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident indexes $item:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
        pub struct $name(pub usize);

        impl std::ops::Index<$name> for Vec<$item> {
            type Output = $item;
            fn index(&self, id: $name) -> &$item {
                &self[id.0]
            }
        }

        impl std::ops::IndexMut<$name> for Vec<$item> {
            fn index_mut(&mut self, id: $name) -> &mut $item {
                &mut self[id.0]
            }
        }
    )*};
}

ids! {
    /// A tensor of the contract.
    TensorId indexes crate::graph::Tensor;
    /// A K/V cache.
    CacheId indexes crate::graph::Cache;
    /// What a convolution or a delta rule keeps for each sequence.
StateId indexes crate::graph::State;
/// A call in the program's source, as one layer reached it.
    SiteId indexes crate::graph::Site;
    /// A buffer of a tape.
    BufferId indexes crate::tape::Buffer;
    /// A kernel of a tape.
    KernelId indexes crate::tape::Kernel;
}

/// A node of the graph. A node's inputs have lower ids than it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub struct NodeId(pub usize);
