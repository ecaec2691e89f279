//! One small index type for each table.

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
        pub struct $name(pub usize);
    )*};
}

ids! {
    /// A node of the graph. A node's inputs have lower ids than it has.
    NodeId;
    /// A tensor of the contract.
    TensorId;
    /// A KV cache.
    CacheId;
    /// What a recurrent primitive keeps for each sequence.
    StateId;
    /// A call in the program's source, as one layer reached it.
    SiteId;
    /// A buffer of a tape.
    BufferId;
    /// A kernel of a tape.
    KernelId;
    /// A device, by its place in the list that a model is lowered for.
    DeviceId;
}

impl DeviceId {
    /// The device that runs whatever is not placed elsewhere.
    pub const MAIN: Self = Self(0);
}

/// Lets an id index the vector of its table's items.
macro_rules! indexes {
    ($id:ty => $item:ty) => {
        impl std::ops::Index<$id> for Vec<$item> {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self[id.0]
            }
        }

        impl std::ops::IndexMut<$id> for Vec<$item> {
            fn index_mut(&mut self, id: $id) -> &mut $item {
                &mut self[id.0]
            }
        }
    };
}

pub(crate) use indexes;
