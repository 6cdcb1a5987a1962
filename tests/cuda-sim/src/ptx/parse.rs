//! Reads a module's text: its directives, variables and kernels.

use std::collections::HashMap;
use std::sync::Arc;

use super::Kernel;
use super::decode::{Decoder, Operand};
use super::opcode::Type;

/// Each shared variable starts in a range of its own, of this size.
const SHARED_SPACING: u64 = 1 << 20;

/// A module's PTX version and target, as 88 for 8.8 and 80 for `sm_80`.
pub fn header(source: &str) -> Option<(i64, i64)> {
    let value = |directive| source.lines().find_map(|line| line.trim().strip_prefix(directive));
    let digits = |text: &str| text.chars().filter(char::is_ascii_digit).collect::<String>().parse().ok();
    Some((digits(value(".version")?)?, digits(value(".target")?)?))
}

/// Decodes a module. `place` puts a variable's contents into device memory and gives their address.
pub fn parse(source: &str, mut place: impl FnMut(&[u8]) -> u64) -> Vec<Kernel> {
    let mut parser = Parser { source: source.into(), tokens: tokenize(source), next: 0 };
    let mut kernels = Vec::new();
    let mut globals = HashMap::new();
    let mut shared = Vec::new();
    while parser.next < parser.tokens.len() {
        match parser.take() {
            ".visible" | ".weak" | ".extern" => {}
            ".global" | ".const" => {
                let variable = parser.variable();
                let contents = parser.initialiser(&variable, &globals);
                globals.insert(variable.name, place(&contents));
            }
            ".shared" => {
                shared.push(parser.variable());
                parser.expect(";");
            }
            ".entry" => kernels.push(parser.kernel(&globals, &shared)),
            ".section" => while parser.take() != "}" {},
            _ => parser.unknown(),
        }
    }
    kernels
}

/// Splits the source into words and punctuation, each with its line. Directives that end with their line and change
/// nothing are dropped.
fn tokenize(source: &str) -> Vec<(&str, usize)> {
    const DROPPED: [&str; 6] = [".version", ".target", ".address_size", ".file", ".loc", ".pragma"];
    let mut tokens = Vec::new();
    for (index, line) in source.lines().enumerate() {
        let mut rest = line.split("//").next().unwrap_or_default().trim();
        if rest.split_whitespace().next().is_some_and(|word| DROPPED.contains(&word)) {
            continue;
        }
        while let Some(first) = rest.chars().next() {
            let is_word = |at: usize| {
                let in_scope = rest[at..].starts_with("::") || rest[..=at].ends_with("::");
                rest.as_bytes()[at].is_ascii_alphanumeric() || b"_$%.".contains(&rest.as_bytes()[at]) || in_scope
            };
            let length = (0..rest.len()).find(|&at| !is_word(at)).unwrap_or(rest.len()).max(first.len_utf8());
            tokens.push((&rest[..length], index + 1));
            rest = rest[length..].trim_start();
        }
    }
    tokens
}

fn literal(text: &str) -> Option<u64> {
    match text.get(..2) {
        Some("0x" | "0X") => u64::from_str_radix(text[2..].trim_end_matches('U'), 16).ok(),
        Some("0f" | "0F" | "0d" | "0D") => u64::from_str_radix(&text[2..], 16).ok(),
        _ if text.starts_with('0') => u64::from_str_radix(text.trim_end_matches('U'), 8).ok(),
        _ => text.trim_end_matches('U').parse().ok(),
    }
}

struct Variable<'a> {
    name: &'a str,
    element: usize,
    /// The size is zero for an array that is declared without one.
    size: usize,
    alignment: usize,
}

struct Parser<'a> {
    source: Arc<str>,
    tokens: Vec<(&'a str, usize)>,
    next: usize,
}

impl<'a> Parser<'a> {
    fn line(&self) -> usize {
        self.tokens[self.next.saturating_sub(1)].1
    }

    fn unknown(&self) -> ! {
        let text = self.source.lines().nth(self.line() - 1).unwrap_or_default().trim();
        let hint = if text.starts_with("mul.f") { " (compile with --fmad=false)" } else { "" };
        violation!("unknown PTX at line {}: `{text}`{hint}", self.line())
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.next).unwrap_or_else(|| self.unknown()).0
    }

    fn take(&mut self) -> &'a str {
        let token = self.peek();
        self.next += 1;
        token
    }

    fn take_if(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, token: &str) {
        if self.take() != token {
            self.unknown()
        }
    }

    fn number(&mut self) -> u64 {
        let negative = self.take_if("-");
        let value = literal(self.take()).unwrap_or_else(|| self.unknown());
        if negative { value.wrapping_neg() } else { value }
    }

    /// Parses items that are separated by commas, up to and including `end`.
    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let mut items = Vec::new();
        while !self.take_if(end) {
            if !items.is_empty() {
                self.expect(",");
            }
            items.push(item(self));
        }
        items
    }

    /// Parses a declaration whose state space has been read.
    fn variable(&mut self) -> Variable<'a> {
        let alignment = self.take_if(".align").then(|| self.number() as usize);
        let element = Type::parse(&self.take()[1..]).unwrap_or_else(|| self.unknown()).bytes();
        if self.take_if(".ptr") {
            self.take_if(".global");
            self.take_if(".align").then(|| self.number());
        }
        let name = self.take();
        let mut size = element;
        while self.take_if("[") {
            size *= self.list("]", Self::number).first().copied().unwrap_or(0) as usize;
        }
        Variable { name, element, size, alignment: alignment.unwrap_or(element) }
    }

    /// Parses a number, or the address of an earlier variable with an optional offset.
    fn initial_value(&mut self, globals: &HashMap<&'a str, u64>) -> u64 {
        let address = if self.take_if("generic") {
            self.expect("(");
            let address = self.initial_value(globals);
            self.expect(")");
            address
        } else if let Some(&address) = globals.get(self.peek()) {
            self.take();
            address
        } else {
            return self.number();
        };
        if self.take_if("+") { address.wrapping_add(self.number()) } else { address }
    }

    fn initialiser(&mut self, variable: &Variable, globals: &HashMap<&'a str, u64>) -> Vec<u8> {
        let values = match self.take_if("=") {
            true if self.take_if("{") => self.list("}", |parser| parser.initial_value(globals)),
            true => vec![self.initial_value(globals)],
            false => Vec::new(),
        };
        self.expect(";");
        let mut bytes: Vec<_> =
            values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(variable.element)).collect();
        bytes.resize(variable.size.max(bytes.len()), 0);
        bytes
    }

    fn kernel(&mut self, globals: &HashMap<&'a str, u64>, shared: &[Variable<'a>]) -> Kernel {
        let kernel = Kernel { name: self.take().to_owned(), source: self.source.clone(), ..Kernel::default() };
        let mut decoder = Decoder::new(kernel, globals.clone());
        self.expect("(");
        self.list(")", |parser| {
            parser.expect(".param");
            let variable = parser.variable();
            let parameters = &mut decoder.kernel.parameters;
            let start = parameters.last().map_or(0, |last| last.end).next_multiple_of(variable.alignment);
            parameters.push(start..start + variable.size);
            decoder.symbols.insert(variable.name, start as u64);
        });
        while !self.take_if("{") {
            let directive = self.take();
            let mut values = [1; 3];
            for value in &mut values {
                *value = self.number() as u32;
                if !self.take_if(",") {
                    break;
                }
            }
            match directive {
                ".maxntid" => decoder.kernel.thread_limit = Some(values.iter().product()),
                ".reqntid" => decoder.kernel.required_block = Some(values),
                ".minnctapersm" | ".maxnreg" => {}
                _ => self.unknown(),
            }
        }
        let body = &self.tokens[self.next..];
        let body = &body[..body.iter().position(|token| token.0 == ".entry").unwrap_or(body.len())];
        for variable in shared.iter().filter(|variable| body.iter().any(|token| token.0 == variable.name)) {
            declare_shared(&mut decoder, variable);
        }
        self.scope(&mut decoder);
        decoder.finish(self.line())
    }

    /// Parses statements, up to and including the closing brace.
    fn scope(&mut self, decoder: &mut Decoder<'a>) {
        decoder.scopes.push(HashMap::new());
        loop {
            match self.take() {
                "{" => self.scope(decoder),
                "}" => break,
                ".reg" => {
                    self.take();
                    self.list(";", |parser| {
                        let name = parser.take();
                        // A numbered range gets its rows as they are used.
                        if parser.take_if("<") { drop(parser.list(">", Self::number)) } else { decoder.declare(name) }
                    });
                }
                ".shared" => {
                    declare_shared(decoder, &self.variable());
                    self.expect(";");
                }
                ".local" => {
                    let variable = self.variable();
                    let start = decoder.kernel.local_bytes.next_multiple_of(variable.alignment);
                    decoder.kernel.local_bytes = start + variable.size;
                    decoder.symbols.insert(variable.name, start as u64);
                    self.expect(";");
                }
                label if self.take_if(":") => {
                    if self.take_if(".branchtargets") {
                        decoder.jump_tables.insert(label, self.list(";", Self::take));
                    } else {
                        decoder.label(label);
                    }
                }
                first => {
                    let guard = (first == "@").then(|| (!self.take_if("!"), self.take()));
                    let opcode = if guard.is_some() { self.take() } else { first };
                    let line = self.line();
                    let operands = self.list(";", Self::operand);
                    decoder.instruction(line, guard, opcode, &operands).unwrap_or_else(|| self.unknown());
                }
            }
        }
        decoder.scopes.pop();
    }

    fn operand(&mut self) -> Operand<'a> {
        if self.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            return Operand::Number(self.number());
        }
        match self.take() {
            "{" => Operand::Vector(self.list("}", Self::operand)),
            "!" => Operand::Not(self.take()),
            "[" => {
                let base = Box::new(self.operand());
                let offset = if self.take_if("+") { self.number() } else { 0 };
                self.expect("]");
                Operand::Address(base, offset)
            }
            name if self.take_if("|") => Operand::Pair(name, self.take()),
            name => Operand::Name(name),
        }
    }
}

/// A shared variable gets the alignment that it declares, and no more.
fn declare_shared<'a>(decoder: &mut Decoder<'a>, variable: &Variable<'a>) {
    let kernel = &mut decoder.kernel;
    let start = if variable.size == 0 {
        kernel.dynamic_shared = SHARED_SPACING + variable.alignment.max(16) as u64;
        kernel.dynamic_shared
    } else {
        let start = (kernel.shared.len() as u64 + 2) * SHARED_SPACING + variable.alignment as u64;
        kernel.shared.push(start..start + variable.size as u64);
        start
    };
    decoder.symbols.insert(variable.name, start);
}
