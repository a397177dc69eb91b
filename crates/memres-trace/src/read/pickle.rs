//! Python pickles, as plain data.
//!
//! Only the opcodes that build numbers, strings, lists and dictionaries exist here, so nothing can be executed. The
//! pickle crates copy a shared value for each use and recurse into nested ones; a snapshot shares its frames among
//! all its events, so this keeps references and uses no recursion.

use std::ops::Range;

use super::{Damage, ReadError};

const MAX_NESTING: usize = 32;
/// Python writes lists and dictionaries a thousand items at a time.
const MAX_PENDING: usize = 1 << 20;
const MAX_CONTAINERS: usize = 32_000_000;
/// Look-ups are linear, and a snapshot's dictionaries have about a dozen keys.
const MAX_KEYS_SEARCHED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    /// `None`, a float, or anything else that a log has no use for.
    Other,
    Integer(u64),
    Text {
        start: u32,
        len: u32,
    },
    List(u32),
    Dictionary(u32),
}

#[derive(Default)]
struct Container {
    /// Of a dictionary, keys and values in turn.
    items: Vec<Value>,
    nesting: usize,
}

pub(super) struct Pickle<'a> {
    bytes: &'a [u8],
    containers: Vec<Container>,
    pub(super) root: Value,
}

impl<'a> Pickle<'a> {
    /// `bytes` is under 4 GiB.
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, ReadError> {
        let mut machine = Machine { bytes, ..Machine::default() };
        loop {
            let offset = machine.position;
            if let Some(root) = machine.step().map_err(|damage| ReadError::Pickle { offset, damage })? {
                return Ok(Self { bytes, containers: machine.containers, root });
            }
        }
    }

    pub(super) fn get(&self, dictionary: Value, key: &str) -> Option<Value> {
        let Value::Dictionary(index) = dictionary else { return None };
        let mut pairs = self.containers[index as usize].items.as_chunks().0.iter().take(MAX_KEYS_SEARCHED);
        pairs.find(|[name, _]| self.raw_text(*name) == Some(key.as_bytes())).map(|[_, value]| *value)
    }

    pub(super) fn items(&self, list: Value) -> &[Value] {
        if let Value::List(index) = list { &self.containers[index as usize].items } else { &[] }
    }

    /// Empty if there is no such list.
    pub(super) fn list(&self, dictionary: Value, key: &str) -> &[Value] {
        self.get(dictionary, key).map_or(&[], |list| self.items(list))
    }

    pub(super) fn integer(&self, dictionary: Value, key: &str) -> Option<u64> {
        if let Value::Integer(number) = self.get(dictionary, key)? { Some(number) } else { None }
    }

    pub(super) fn text(&self, dictionary: Value, key: &str) -> Option<&'a [u8]> {
        self.raw_text(self.get(dictionary, key)?)
    }

    fn raw_text(&self, value: Value) -> Option<&'a [u8]> {
        if let Value::Text { start, len } = value { Some(&self.bytes[start as usize..][..len as usize]) } else { None }
    }
}

#[derive(Default)]
struct Machine<'a> {
    bytes: &'a [u8],
    position: usize,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    containers: Vec<Container>,
}

impl Machine<'_> {
    /// Carries out one opcode, and gives the result after the last. The comments have Python's names for them.
    fn step(&mut self) -> Result<Option<Value>, Damage> {
        let opcode = self.number(1)? as u8;
        // Of the opcodes that come in several widths, the bytes of this one's operand.
        let width = match opcode {
            b'K' | b'h' | b'q' | b'C' | b'U' | 0x80 | 0x8a | 0x8c => 1,
            b'M' => 2,
            b'G' | 0x8d | 0x8e | 0x95 => 8,
            _ => 4,
        };
        match opcode {
            // STOP
            b'.' => return self.top().map(Some),
            // PROTO, FRAME
            0x80 | 0x95 => _ = self.take(width)?,
            // NONE, NEWTRUE, NEWFALSE
            b'N' | 0x88 | 0x89 => self.stack.push(Value::Other),
            // BINFLOAT
            b'G' => self.take(width).map(|_| self.stack.push(Value::Other))?,
            // BININT1, BININT2
            b'K' | b'M' => self.number(width).map(|number| self.stack.push(Value::Integer(number)))?,
            // BININT
            b'J' => self.push_signed(width)?,
            // LONG1, LONG4
            0x8a | 0x8b => self.number(width).and_then(|len| self.push_signed(len as usize))?,
            // The strings and byte strings
            b'X' | b'T' | b'U' | b'B' | b'C' | 0x8c..=0x8e => {
                let text = self.number(width).and_then(|len| self.take(len as usize))?;
                self.stack.push(Value::Text { start: text.start as u32, len: text.len() as u32 });
            }
            // MARK
            b'(' if self.marks.len() >= MAX_NESTING => return Err(too_deep()),
            b'(' => self.marks.push(self.stack.len()),
            // EMPTY_DICT
            b'}' => self.push_container(Value::Dictionary, self.stack.len())?,
            // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            b']' | b')' | 0x8f => self.push_container(Value::List, self.stack.len())?,
            // TUPLE1 to TUPLE3
            0x85..=0x87 => {
                self.last(usize::from(opcode - 0x84)).and_then(|from| self.push_container(Value::List, from))?
            }
            // TUPLE, FROZENSET
            b't' | 0x91 => self.mark().and_then(|from| self.push_container(Value::List, from))?,
            // APPEND, SETITEM
            b'a' | b's' => self.last(1 + usize::from(opcode == b's')).and_then(|from| self.extend(from))?,
            // APPENDS, SETITEMS, ADDITEMS
            b'e' | b'u' | 0x90 => self.mark().and_then(|from| self.extend(from))?,
            // MEMOIZE, BINPUT, LONG_BINPUT: Python numbers the entries in order.
            0x94 | b'q' | b'r' => {
                if opcode != 0x94 && self.number(width)? != self.memo.len() as u64 {
                    return Err(Damage::Malformed);
                }
                self.memo.push(self.top()?);
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let index = self.number(width)? as usize;
                self.stack.push(*self.memo.get(index).ok_or(Damage::Malformed)?);
            }
            _ => return Err(Damage::NotData(opcode)),
        }
        if self.stack.len() > MAX_PENDING { Err(Damage::Limit(MAX_PENDING, "values in a tuple")) } else { Ok(None) }
    }

    fn take(&mut self, len: usize) -> Result<Range<usize>, Damage> {
        let end = self.position.checked_add(len).filter(|&end| end <= self.bytes.len()).ok_or(Damage::CutOff)?;
        Ok(std::mem::replace(&mut self.position, end)..end)
    }

    fn number(&mut self, width: usize) -> Result<u64, Damage> {
        Ok(little_endian(&self.bytes[self.take(width)?]))
    }

    fn push_signed(&mut self, width: usize) -> Result<(), Damage> {
        let bytes = &self.bytes[self.take(width)?];
        let fits = bytes.last().is_none_or(|&top| top < 0x80) && bytes.iter().skip(8).all(|&byte| byte == 0);
        self.stack.push(if fits { Value::Integer(little_endian(bytes)) } else { Value::Other });
        Ok(())
    }

    fn top(&self) -> Result<Value, Damage> {
        self.stack.last().copied().ok_or(Damage::Malformed)
    }

    /// Where the last `count` values begin.
    fn last(&self, count: usize) -> Result<usize, Damage> {
        self.stack.len().checked_sub(count).ok_or(Damage::Malformed)
    }

    fn mark(&mut self) -> Result<usize, Damage> {
        self.marks.pop().filter(|&from| from <= self.stack.len()).ok_or(Damage::Malformed)
    }

    /// Replaces the values from `from` on with a container of them.
    fn push_container(&mut self, kind: fn(u32) -> Value, from: usize) -> Result<(), Damage> {
        if self.containers.len() >= MAX_CONTAINERS {
            return Err(Damage::Limit(MAX_CONTAINERS, "lists and dictionaries"));
        }
        self.stack.insert(from, kind(self.containers.len() as u32));
        self.containers.push(Container::default());
        self.extend(from + 1)
    }

    /// Moves the values from `from` on into the container before them.
    fn extend(&mut self, from: usize) -> Result<(), Damage> {
        let index_of = |value: &Value| match value {
            Value::List(index) | Value::Dictionary(index) => Some(*index as usize),
            _ => None,
        };
        let index = self.stack[..from].last().and_then(index_of).ok_or(Damage::Malformed)?;
        let inner = self.stack[from..].iter().filter_map(index_of).map(|item| self.containers[item].nesting + 1).max();
        let container = &mut self.containers[index];
        container.nesting = container.nesting.max(inner.unwrap_or(0));
        container.items.extend(self.stack.drain(from..));
        if container.nesting >= MAX_NESTING { Err(too_deep()) } else { Ok(()) }
    }
}

fn too_deep() -> Damage {
    Damage::Limit(MAX_NESTING, "levels of nesting")
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).rfold(0, |number, &byte| number << 8 | u64::from(byte))
}
