//! Compiles and runs a template. minijinja has no hooks for its syntax or its operators, so where they differ from
//! Jinja2's, the tokens and the instructions are edited.

use minijinja::machinery::{self, CodeGenerator, Instruction, Token, Vm, WhitespaceConfig};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Value};

use crate::jinja2::{self, Python};
use crate::{guard, Sink, Span};

const NAME: &str = "chat template";
const WHITESPACE: WhitespaceConfig = WhitespaceConfig {
    keep_trailing_newline: false,
    lstrip_blocks: true,
    trim_blocks: true,
};

/// Spells the escapes that only Python has, or only minijinja, in a way that both read alike.
fn with_common_escapes(literal: &str) -> String {
    let mut result = String::new();
    let mut rest = literal;
    while let Some((before, after)) = rest.split_once('\\') {
        let wide = after.strip_prefix('U').and_then(|digits| digits.get(..8));
        let wide = wide.and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?));
        let (spelling, length) = match (wide, after.bytes().next()) {
            (Some(character), _) => (character.to_string(), 9),
            (_, Some(b'\n')) => (String::new(), 1),
            (_, Some(b'a')) => (r"\x07".into(), 1),
            (_, Some(b'v')) => (r"\x0b".into(), 1),
            (_, Some(b'/')) => (r"\\/".into(), 1),
            (_, Some(b'\\')) => (r"\\".into(), 1),
            _ => (r"\".into(), 0),
        };
        result.extend([before, &spelling]);
        rest = &after[length..];
    }
    result + rest
}

fn with_common_syntax(source: &str) -> String {
    let mut result = String::new();
    let mut copied = 0;
    let mut opens_block = false;
    // The parser reports a bad token.
    for (token, span) in machinery::tokenize(source, false, SyntaxConfig, WHITESPACE).map_while(Result::ok) {
        let (start, end) = (span.start_offset as usize, span.end_offset as usize);
        let is_keyword = std::mem::replace(&mut opens_block, matches!(token, Token::BlockStart));
        let spelling = match token {
            // These mark text for training.
            Token::Ident("generation") if is_keyword => "with".into(),
            Token::Ident("endgeneration") if is_keyword => "endwith".into(),
            // An undefined variable adds no text, and keeps the compiler from joining constants in its own way.
            Token::Tilde => "~ _nibble_undefined ~".into(),
            Token::String(_) => with_common_escapes(&source[start..end]),
            _ => continue,
        };
        result.extend([&source[copied..start], &spelling]);
        copied = end;
    }
    result + &source[copied..]
}

#[no_mangle]
unsafe extern "C" fn bridge_template_render(
    source: Span<u8>,
    variables: Span<u8>,
    python: &Python,
    sink: Sink,
) -> bool {
    guard(sink, || {
        let source = with_common_syntax(&source.text()?.replace("\r\n", "\n").replace('\r', "\n"));
        let mut generator = CodeGenerator::new(NAME, &source);
        generator.compile_stmt(&machinery::parse(&source, NAME, SyntaxConfig, WHITESPACE)?);
        let (mut instructions, blocks) = generator.finish();
        if variables.size == 0 {
            return Ok(());
        }
        for index in 0..instructions.len().try_into()? {
            match instructions.get_mut(index) {
                Some(slot @ Instruction::StringConcat) => *slot = Instruction::ApplyFilter("~", Some(2), !0),
                Some(slot @ Instruction::Rem) => *slot = Instruction::ApplyFilter("%", Some(2), !0),
                _ => {}
            }
        }
        let env = jinja2::environment(python)?;
        let variables: Value = serde_json::from_slice(variables.items())?;
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        Vm::new(&env).eval(&instructions, variables, &blocks, &mut output, AutoEscape::None)?;
        sink.write(text.as_bytes());
        Ok(())
    })
}
