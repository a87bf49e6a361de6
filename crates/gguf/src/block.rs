//! The formats in which tensors store their weights.

use std::fmt;

macro_rules! block_types {
    ($($name:ident = $id:literal, $len:literal, $bytes:literal;)*) => {
        /// How a tensor stores its weights. The discriminant is the id in the file.
        #[allow(non_camel_case_types, missing_docs)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum BlockType {
            $($name = $id,)*
            /// Whole numbers, which are no weights: a table of experts.
            I32 = 26,
        }

        impl BlockType {
            /// Every supported type of weights.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// The name that GGUF tools use, such as `Q4_K`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::I32 => "I32",
                }
            }

            /// Weights in one block.
            #[inline]
            pub const fn block_len(self) -> usize {
                match self {
                    $(Self::$name => $len,)*
                    Self::I32 => 1,
                }
            }

            /// Bytes in one block.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self {
                    $(Self::$name => $bytes,)*
                    Self::I32 => 4,
                }
            }
        }
    };
}

block_types! {
    F32 = 0, 1, 4;
    F16 = 1, 1, 2;
    BF16 = 30, 1, 2;
    Q4_0 = 2, 32, 18;
    Q4_1 = 3, 32, 20;
    Q5_0 = 6, 32, 22;
    Q5_1 = 7, 32, 24;
    Q8_0 = 8, 32, 34;
    Q2_K = 10, 256, 84;
    Q3_K = 11, 256, 110;
    Q4_K = 12, 256, 144;
    Q5_K = 13, 256, 176;
    Q6_K = 14, 256, 210;
    IQ1_S = 19, 256, 50;
    IQ1_M = 29, 256, 56;
    IQ2_XXS = 16, 256, 66;
    IQ2_XS = 17, 256, 74;
    IQ2_S = 22, 256, 82;
    IQ3_XXS = 18, 256, 98;
    IQ3_S = 21, 256, 110;
    IQ4_NL = 20, 32, 18;
    IQ4_XS = 23, 256, 136;
    MXFP4 = 39, 32, 17;
    NVFP4 = 40, 64, 36;
    Q2_0 = 42, 64, 18;
    F8_E4M3 = 43, 1, 1;
}

impl BlockType {
    /// The type with this id in a file, if it is supported.
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().chain([Self::I32]).find(|&kind| kind as u32 == id)
    }

    /// Whether weights are plain floating-point numbers.
    pub const fn is_float(self) -> bool {
        self.block_len() == 1 && !matches!(self, Self::I32)
    }

    /// Whether they are F32, F16 or BF16, as norms and other short lists of numbers must be.
    pub const fn is_wide_float(self) -> bool {
        self.is_float() && self.block_bytes() > 1
    }

    /// Bytes that hold `weights` weights, which must be a whole number of blocks.
    #[inline]
    pub const fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_len() * self.block_bytes()
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
