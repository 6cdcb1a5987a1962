//! An instruction's name and modifiers. Decoding takes the modifiers that it understands, and none may be left.

use super::Space;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Bits,
    Unsigned,
    Signed,
    Float,
    BrainFloat,
    Predicate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Type {
    pub class: Class,
    pub bits: u32,
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        if name == "pred" {
            return Some(Self { class: Class::Predicate, bits: 1 });
        }
        let (letters, digits) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
        let class = match letters {
            "b" => Class::Bits,
            "u" => Class::Unsigned,
            "s" => Class::Signed,
            "f" => Class::Float,
            "bf" => Class::BrainFloat,
            _ => return None,
        };
        digits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits)).map(|bits| Self { class, bits })
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    pub fn is_signed(self) -> bool {
        self.class == Class::Signed
    }

    pub fn is_float(self) -> bool {
        matches!(self.class, Class::Float | Class::BrainFloat)
    }

    /// Extends a value of this type to 64 bits.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits;
        if self.is_signed() { ((value << spare) as i64 >> spare) as u64 } else { value << spare >> spare }
    }

    /// The number that a value of this integer type stands for.
    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed() { (self.extend(value) as i64).into() } else { self.extend(value).into() }
    }

    pub fn saturate(self, value: i128) -> u64 {
        let least = if self.is_signed() { -1 << (self.bits - 1) } else { 0 };
        let count = 1 << self.bits;
        value.clamp(least, least + count - 1) as u64
    }
}

pub struct Opcode<'a> {
    pub name: &'a str,
    modifiers: Vec<&'a str>,
}

impl<'a> Opcode<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut parts = text.split('.');
        Self { name: parts.next().unwrap_or_default(), modifiers: parts.collect() }
    }

    fn take_with<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let index = self.modifiers.iter().position(|modifier| parse(modifier).is_some())?;
        parse(self.modifiers.remove(index))
    }

    /// Takes the first modifier that is one of `choices`.
    pub fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.take_with(|modifier| choices.contains(&modifier).then_some(modifier))
    }

    pub fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    pub fn take_type(&mut self) -> Option<Type> {
        self.take_with(Type::parse)
    }

    pub fn take_space(&mut self) -> Space {
        match self.take_any(&["global", "const", "shared", "shared::cta", "local", "param"]) {
            Some("global") => Space::Global,
            Some("const") => Space::Constant,
            Some("local") => Space::Local,
            Some("param") => Space::Parameter,
            Some(_) => Space::Shared,
            None => Space::Generic,
        }
    }

    /// Drops cache hints, which change no result.
    pub fn drop_hints(&mut self) {
        let is_hint = |name: &str| ["ca", "cg", "cs", "lu", "wb", "wt"].contains(&name) || name.starts_with(['L']);
        self.modifiers.retain(|modifier| !is_hint(modifier));
    }

    pub fn is_spent(&self) -> bool {
        self.modifiers.is_empty()
    }
}
