use std::ffi::c_void;
use std::io;

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{filters, AutoEscape, Environment, Error, ErrorKind, State, Value};

use crate::{create, destroy, guard, Sink, Span};

const NAME: &str = "chat template";

/// Runs a Python function that C++ implements, by name, on a JSON list of arguments.
type Python = unsafe extern "C" fn(name: Span<u8>, arguments: Span<u8>, sink: Sink) -> bool;

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn call(python: Python, name: &str, arguments: &[Value]) -> Result<String, Error> {
    unsafe extern "C" fn assign(target: *mut c_void, bytes: Span<u8>) {
        *target.cast::<String>() = String::from_utf8_lossy(bytes.items()).into_owned();
    }
    let arguments = serde_json::to_vec(arguments).map_err(invalid)?;
    let mut result = String::new();
    let sink = Sink {
        target: (&raw mut result).cast(),
        assign,
    };
    if unsafe { python(Span::of(name.as_bytes()), Span::of(&arguments), sink) } {
        Ok(result)
    } else {
        Err(invalid(result))
    }
}

fn to_text(python: Python, value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => call(python, "repr", std::slice::from_ref(value)),
        ValueKind::Number if !value.is_integer() => call(python, "repr", std::slice::from_ref(value)),
        _ => Ok(value.to_string()),
    }
}

fn is_collection(value: &Value) -> bool {
    !matches!(value.kind(), ValueKind::None | ValueKind::Bool | ValueKind::Number)
}

/// Where Jinja2, as transformers sets it up, differs from minijinja.
fn follow_jinja2(env: &mut Environment<'static>, python: Python) {
    env.set_trim_blocks(true);
    env.set_lstrip_blocks(true);
    env.set_auto_escape_callback(|_| AutoEscape::None);
    env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    env.set_formatter(move |out, _, value| Ok(out.write_str(&to_text(python, value)?)?));

    env.add_filter("string", move |value: &Value| to_text(python, value));
    env.add_filter("tojson", move |value: Value, named: Kwargs| {
        call(python, "dumps", &[value, named.into()])
    });
    for (name, filter) in [
        ("lower", Value::from_function(filters::lower)),
        ("upper", Value::from_function(filters::upper)),
        ("trim", Value::from_function(filters::trim)),
        ("replace", Value::from_function(filters::replace)),
    ] {
        env.add_filter(name, move |state: &State, value: &Value, rest: Rest<Value>| {
            let text = Value::from(to_text(python, value)?);
            filter.call(state, &[&[text], &rest[..]].concat())
        });
    }
    for name in ["length", "count"] {
        env.add_filter(name, |value: &Value| match value.kind() {
            ValueKind::Undefined => Ok(0),
            _ => filters::length(value),
        });
    }
    env.add_filter("items", |value: &Value| match value.kind() {
        ValueKind::Undefined => Ok(Value::from(Vec::<Value>::new())),
        _ => filters::items(value),
    });

    env.add_test("iterable", is_collection);
    env.add_test("sequence", is_collection);
    env.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
    });

    env.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    env.add_function("strftime_now", move |arguments: Rest<Value>| {
        call(python, "strftime_now", &arguments)
    });
}

struct BoundedText {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for BoundedText {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + more.len() > self.limit {
            return Err(io::Error::other("the text is too long"));
        }
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[no_mangle]
unsafe extern "C" fn bridge_template_new(
    source: Span<u8>,
    max_steps: u64,
    python: Python,
    handle: *mut *mut Environment<'static>,
    sink: Sink,
) -> bool {
    create(handle, sink, || {
        let mut env = Environment::new();
        follow_jinja2(&mut env, python);
        env.set_fuel(Some(max_steps));
        env.add_template_owned(NAME, source.text()?.to_owned())?;
        Ok(env)
    })
}

#[no_mangle]
unsafe extern "C" fn bridge_template_free(env: *mut Environment<'static>) {
    destroy(env);
}

#[no_mangle]
unsafe extern "C" fn bridge_template_render(env: &Environment, variables: Span<u8>, limit: usize, sink: Sink) -> bool {
    guard(sink, || {
        let variables: serde_json::Value = serde_json::from_slice(variables.items())?;
        let mut text = BoundedText {
            bytes: Vec::new(),
            limit,
        };
        env.get_template(NAME)?.render_captured_to(variables, &mut text)?;
        sink.write(&text.bytes);
        Ok(())
    })
}
