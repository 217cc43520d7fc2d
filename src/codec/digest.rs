//! A hash of what serde sees of a value, to compare values that have no `PartialEq`.
//!
//! It ignores the order within a collection: the encoding keeps that, and two equal `HashSet`s
//! differ in it.

use std::fmt::Error;

use serde::ser::{self, Serialize};

use crate::hash::hash;

pub(super) fn digest<T: Serialize + ?Sized>(value: &T) -> Result<u64, Error> {
    value.serialize(Digest::<false>)
}

/// Whether `value` can be serialized, and has neither NaN nor an infinity anywhere in it.
pub(crate) fn is_finite<T: Serialize + ?Sized>(value: &T) -> bool {
    value.serialize(Digest::<true>).is_ok()
}

/// Cheap enough to run for each byte of a large `Vec<u8>`.
#[inline(always)]
fn mix(shape: u64, content: u64) -> u64 {
    let spread = (content ^ shape.rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ (spread >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93).wrapping_add(shape)
}

/// With `FINITE`, it fails at NaN and at an infinity.
struct Digest<const FINITE: bool>;

impl<const FINITE: bool> Digest<FINITE> {
    fn float(value: f64) -> Result<u64, Error> {
        if FINITE && !value.is_finite() { Err(Error) } else { Ok(value.to_bits()) }
    }
}

macro_rules! scalars {
    ($($method:ident($value:ident: $type:ty) => $shape:literal, $content:expr;)*) => {$(
        #[inline]
        fn $method(self, $value: $type) -> Result<u64, Error> {
            Ok(mix($shape, $content))
        }
    )*};
}

impl<const FINITE: bool> ser::Serializer for Digest<FINITE> {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Parts<FINITE>;
    type SerializeTuple = Parts<FINITE>;
    type SerializeTupleStruct = Parts<FINITE>;
    type SerializeTupleVariant = Parts<FINITE>;
    type SerializeMap = Parts<FINITE>;
    type SerializeStruct = Parts<FINITE>;
    type SerializeStructVariant = Parts<FINITE>;

    scalars! {
        serialize_bool(value: bool) => 1, value as u64;
        serialize_i8(value: i8) => 2, value as u64;
        serialize_i16(value: i16) => 3, value as u64;
        serialize_i32(value: i32) => 4, value as u64;
        serialize_i64(value: i64) => 5, value as u64;
        serialize_i128(value: i128) => 6, hash(value);
        serialize_u8(value: u8) => 7, value as u64;
        serialize_u16(value: u16) => 8, value as u64;
        serialize_u32(value: u32) => 9, value as u64;
        serialize_u64(value: u64) => 10, value;
        serialize_u128(value: u128) => 11, hash(value);
        serialize_f32(value: f32) => 12, Self::float(value.into())?;
        serialize_f64(value: f64) => 13, Self::float(value)?;
        serialize_char(value: char) => 14, value as u64;
        serialize_str(value: &str) => 15, hash(value);
        serialize_bytes(value: &[u8]) => 16, hash(value);
        serialize_unit_struct(name: &'static str) => 17, hash(name);
    }

    fn serialize_unit(self) -> Result<u64, Error> {
        Ok(mix(18, 0))
    }

    fn serialize_none(self) -> Result<u64, Error> {
        Ok(mix(19, 0))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<u64, Error> {
        Ok(mix(20, value.serialize(Digest::<FINITE>)?))
    }

    fn serialize_unit_variant(self, name: &str, _: u32, variant: &str) -> Result<u64, Error> {
        Ok(hash((name, variant)))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Result<u64, Error> {
        Ok(mix(hash(name), value.serialize(Digest::<FINITE>)?))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result<u64, Error> {
        Ok(mix(hash((name, variant)), value.serialize(Digest::<FINITE>)?))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts<FINITE>, Error> {
        Ok(Parts::of(21))
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts<FINITE>, Error> {
        Ok(Parts::of(22))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts<FINITE>, Error> {
        Ok(Parts::of(23))
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Result<Parts<FINITE>, Error> {
        Ok(Parts::of(hash(name)))
    }

    fn serialize_struct(self, name: &str, _: usize) -> Result<Parts<FINITE>, Error> {
        Ok(Parts::of(hash(name)))
    }

    fn serialize_tuple_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Parts<FINITE>, Error> {
        Ok(Parts::of(hash((name, variant))))
    }

    fn serialize_struct_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Parts<FINITE>, Error> {
        Ok(Parts::of(hash((name, variant))))
    }
}

struct Parts<const FINITE: bool> {
    shape: u64,
    /// Of the field or map key that the next part belongs to.
    label: u64,
    sum: u64,
}

impl<const FINITE: bool> Parts<FINITE> {
    fn of(shape: u64) -> Self {
        Self { shape, label: 0, sum: 0 }
    }

    #[inline]
    fn add<T: Serialize + ?Sized>(&mut self, part: &T) -> Result<(), Error> {
        self.sum = self.sum.wrapping_add(mix(self.label, part.serialize(Digest::<FINITE>)?));
        Ok(())
    }

    fn total(self) -> Result<u64, Error> {
        Ok(mix(self.shape, self.sum))
    }
}

macro_rules! compounds {
    ($($compound:ident::$method:ident($($label:ident)?);)*) => {$(
        impl<const FINITE: bool> ser::$compound for Parts<FINITE> {
            type Ok = u64;
            type Error = Error;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($label: &'static str,)? part: &T) -> Result<(), Error> {
                $(self.label = hash($label);)?
                self.add(part)
            }

            fn end(self) -> Result<u64, Error> {
                self.total()
            }
        }
    )*};
}

compounds! {
    SerializeSeq::serialize_element();
    SerializeTuple::serialize_element();
    SerializeTupleStruct::serialize_field();
    SerializeTupleVariant::serialize_field();
    SerializeStruct::serialize_field(name);
    SerializeStructVariant::serialize_field(name);
}

impl<const FINITE: bool> ser::SerializeMap for Parts<FINITE> {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.label = key.serialize(Digest::<FINITE>)?;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.add(value)
    }

    fn end(self) -> Result<u64, Error> {
        self.total()
    }
}
