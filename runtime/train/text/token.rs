//! A token id with what training must know about its place in a document.

/// An id in the low 30 bits, and two flags. Documents' bounds travel with the tokens, so they need no index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct Token(u32);

impl Token {
    /// The number of ids that fit.
    pub const MAX_VOCABULARY: u32 = 1 << 30;
    const FIRST: u32 = 1 << 31;
    const CONTEXT: u32 = 1 << 30;

    /// A token inside a document, which the model learns to predict.
    pub fn new(id: u32) -> Self {
        Self(id)
    }

    pub fn id(self) -> u32 {
        self.0 % Self::MAX_VOCABULARY
    }

    pub fn mark_first(&mut self) {
        self.0 |= Self::FIRST;
    }

    /// Makes it a token that the model reads but does not learn to predict, such as one of a user's message.
    pub fn mark_context(&mut self) {
        self.0 |= Self::CONTEXT;
    }

    pub fn starts_document(self) -> bool {
        self.0 & Self::FIRST != 0
    }

    /// Whether it is the label of the token before it.
    pub fn is_target(self) -> bool {
        self.0 & (Self::FIRST | Self::CONTEXT) == 0
    }
}
