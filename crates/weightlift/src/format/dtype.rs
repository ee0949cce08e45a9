//! Element types.

use std::fmt;

/// Defines [`Dtype`] from lines of the form `NAME: values in bytes`, which give the size of each type's block.
macro_rules! dtypes {
    ($($variant:ident: $values:literal in $bytes:literal,)*) => {
        /// The type of a tensor's elements, named as safetensors and GGUF name them.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[allow(missing_docs, non_camel_case_types)]
        #[non_exhaustive]
        pub enum Dtype {
            $($variant,)*
        }

        impl Dtype {
            /// The type's name, such as `BF16`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($variant),)*
                }
            }

            #[doc(hidden)]
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $(stringify!($variant) => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// Returns the type's smallest unit of storage, as its number of values and its size in bytes. A type with
            /// more than one value in a block is called packed.
            pub(crate) fn block(self) -> (u64, u64) {
                match self {
                    $(Self::$variant => ($values, $bytes),)*
                }
            }
        }
    };
}

dtypes! {
    BOOL: 1 in 1,
    U8: 1 in 1,
    I8: 1 in 1,
    U16: 1 in 2,
    I16: 1 in 2,
    U32: 1 in 4,
    I32: 1 in 4,
    U64: 1 in 8,
    I64: 1 in 8,
    F16: 1 in 2,
    BF16: 1 in 2,
    F32: 1 in 4,
    F64: 1 in 8,
    C64: 1 in 8,
    F8_E4M3: 1 in 1,
    F8_E5M2: 1 in 1,
    F8_E8M0: 1 in 1,
    F8_E4M3FNUZ: 1 in 1,
    F8_E5M2FNUZ: 1 in 1,
    F4: 2 in 1,
    F6_E2M3: 4 in 3,
    F6_E3M2: 4 in 3,
    C128: 1 in 16,
    Q4_0: 32 in 18,
    Q4_1: 32 in 20,
    Q5_0: 32 in 22,
    Q5_1: 32 in 24,
    Q8_0: 32 in 34,
    Q8_1: 32 in 40,
    Q2_K: 256 in 84,
    Q3_K: 256 in 110,
    Q4_K: 256 in 144,
    Q5_K: 256 in 176,
    Q6_K: 256 in 210,
    Q8_K: 256 in 292,
    IQ2_XXS: 256 in 66,
    IQ2_XS: 256 in 74,
    IQ3_XXS: 256 in 98,
    IQ1_S: 256 in 50,
    IQ4_NL: 32 in 18,
    IQ3_S: 256 in 110,
    IQ2_S: 256 in 82,
    IQ4_XS: 256 in 136,
    IQ1_M: 256 in 56,
    TQ1_0: 256 in 54,
    TQ2_0: 256 in 66,
    MXFP4: 32 in 17,
    NVFP4: 64 in 36,
    Q1_0: 128 in 18,
}

impl Dtype {
    /// Returns the size in bytes of a tensor of this shape, or `None` if that overflows or the values do not fill a
    /// whole number of blocks.
    pub(crate) fn nbytes(self, shape: &[u64]) -> Option<u64> {
        let (values, bytes) = self.block();
        // Frameworks refuse a shape whose other dimensions overflow, even when one is zero.
        let bound = shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size.max(1)))?;
        i64::try_from((bound / values).checked_mul(bytes)?).ok()?;
        let count = if shape.contains(&0) { 0 } else { bound };
        count.is_multiple_of(values).then(|| count / values * bytes)
    }

    /// Returns the size in bytes of one element of the array that holds this type. Packed types are held as bytes.
    pub(crate) fn element_size(self) -> u64 {
        match self.block() {
            (1, bytes) => bytes,
            _ => 1,
        }
    }

    /// Whether the option `dtype` converts tensors of this type. It leaves narrower floats alone, since their values
    /// are meaningless without their scales.
    pub(crate) fn is_convertible(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Returns the size in bytes of the unit that byte order applies to. A complex element is two such numbers.
    pub(crate) fn number_size(self) -> u64 {
        self.element_size() / if matches!(self, Self::C64 | Self::C128) { 2 } else { 1 }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
