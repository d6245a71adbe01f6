//! Where the filters, tests and methods of Jinja2, as transformers sets it up, differ from minijinja's. Those that
//! need neither its values nor Unicode's tables are in `templates/python_builtins.cpp`.

use std::ffi::c_void;

use minijinja::value::{from_args, Kwargs, Rest, ValueKind};
use minijinja::{filters, format_filter, Environment, Error, ErrorKind, FormatStyle, State, Value};
use minijinja_contrib::{globals, pycompat};

use crate::{Failure, Sink, Span};

type Call = unsafe extern "C" fn(name: Span<u8>, arguments: Span<u8>, sink: Sink) -> bool;

#[repr(C)]
pub(crate) struct Python {
    names: Span<u8>,
    call: Call,
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn call(python: Call, name: &str, subject: &Value, arguments: &[Value]) -> Result<Value, Error> {
    unsafe extern "C" fn assign(target: *mut c_void, bytes: Span<u8>) {
        *target.cast::<String>() = String::from_utf8_lossy(bytes.items()).into_owned();
    }
    let (positional, keywords): (&[Value], Kwargs) = from_args(arguments)?;
    let subject = if subject.is_undefined() {
        "".into()
    } else {
        subject.clone()
    };
    let arguments = ([&[subject], positional].concat(), Value::from(keywords));
    let arguments = serde_json::to_vec(&arguments).map_err(invalid)?;
    let mut result = String::new();
    let sink = Sink {
        target: (&raw mut result).cast(),
        assign,
    };
    if unsafe { python(Span::of(name.as_bytes()), Span::of(&arguments), sink) } {
        serde_json::from_str(&result).map_err(invalid)
    } else {
        Err(invalid(result))
    }
}

fn is_container(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Map | ValueKind::Seq | ValueKind::Iterable)
}

fn is_float(value: &Value) -> bool {
    value.is_number() && !value.is_integer()
}

fn to_text(python: Call, value: &Value) -> Result<String, Error> {
    if is_container(value) || is_float(value) {
        return Ok(call(python, "string", value, &[])?.to_string());
    }
    Ok(value.to_string())
}

fn format(python: Call, style: FormatStyle, pattern: &str, arguments: &[Value]) -> Result<Value, Error> {
    let has_keys = pattern.contains("%(");
    let has_number_format = ["%d", "%f", "%.", "%e", "%g", ":."]
        .iter()
        .any(|sign| pattern.contains(sign));
    let prepare = |value: &Value| match value.kind() {
        ValueKind::Map if has_keys || value.is_kwargs() => Ok(value.clone()),
        ValueKind::Number if has_number_format || value.is_integer() => Ok(value.clone()),
        _ => to_text(python, value).map(Value::from),
    };
    let arguments = arguments.iter().map(prepare).collect::<Result<Vec<_>, _>>()?;
    format_filter(style, pattern, &arguments).map(Value::from)
}

fn title(text: &str, ends_word: fn(char) -> bool) -> String {
    let capitalize = |word: &str| {
        let (first, rest) = word.split_at(word.chars().next().map_or(0, char::len_utf8));
        first.to_uppercase() + &rest.to_lowercase()
    };
    text.split_inclusive(ends_word).map(capitalize).collect()
}

fn add_methods(env: &mut Environment<'static>, python: Call, names: Vec<String>) {
    env.set_unknown_method_callback(move |state, value, method, arguments| {
        let name = format!(".{method}");
        let has = |test: fn(char) -> bool| value.as_str().is_some_and(|text| text.chars().any(test));
        match (value.as_str(), method) {
            // The crate's own do not copy the text, but take no range.
            (Some(_), "startswith" | "endswith") if arguments.len() == 1 => {}
            (Some(_), _) if names.contains(&name) => return call(python, &name, value, arguments),
            (Some(text), "format") => return format(python, FormatStyle::StrFormat, text, arguments),
            (Some(text), "title") => return Ok(title(text, |c| !c.is_lowercase() && !c.is_uppercase()).into()),
            (Some(_), "islower") => return Ok((has(char::is_lowercase) && !has(char::is_uppercase)).into()),
            (Some(_), "isupper") => return Ok((has(char::is_uppercase) && !has(char::is_lowercase)).into()),
            (Some(""), "isspace" | "isdigit" | "isnumeric" | "isalnum" | "isalpha") => return Ok(false.into()),
            (None, "copy") if is_container(value) => return Ok(value.clone()),
            (None, "index") if arguments.len() == 1 => {
                let position = value.try_iter()?.position(|item| item == arguments[0]);
                return position
                    .map(Value::from)
                    .ok_or_else(|| invalid("the value is not in the list"));
            }
            _ => {}
        }
        pycompat::unknown_method_callback(state, value, method, arguments)
    });
}

fn add_operators(env: &mut Environment<'static>, python: Call) {
    env.add_filter("~", move |a: &Value, b: &Value| {
        match b.is_undefined() && a.as_str().is_some() {
            true => Ok::<_, Error>(a.clone()),
            false => Ok((to_text(python, a)? + &to_text(python, b)?).into()),
        }
    });
    env.add_filter("%", move |a: &Value, b: &Value| match a.as_str() {
        Some(pattern) if b.kind() == ValueKind::Seq => {
            format(python, FormatStyle::Printf, pattern, &Vec::from_iter(b.try_iter()?))
        }
        Some(pattern) => format(python, FormatStyle::Printf, pattern, std::slice::from_ref(b)),
        None => call(python, "modulo", a, std::slice::from_ref(b)),
    });
}

/// Jinja2 takes each of `names` by position or by keyword, and `filter` only by keyword.
fn add_with_keywords(env: &mut Environment<'static>, name: &'static str, filter: Value, names: &'static [&str]) {
    env.add_filter(name, move |state: &State, value: Value, rest: Rest<Value>| {
        let (positional, keywords): (&[Value], Kwargs) = from_args(&rest)?;
        let mut all = Vec::from_iter(names.iter().copied().zip(positional.iter().cloned()));
        for key in keywords.args() {
            all.push((key, keywords.get(key)?));
        }
        filter.call(state, &[value, Kwargs::from_iter(all).into()])
    });
}

fn add_filters(env: &mut Environment<'static>, python: Call) {
    env.add_filter("string", move |value: &Value| to_text(python, value));
    env.add_filter("safe", move |value: &Value| {
        to_text(python, value).map(Value::from_safe_string)
    });
    env.add_filter("lower", move |value: &Value| {
        to_text(python, value).map(|text| text.to_lowercase())
    });
    env.add_filter("upper", move |value: &Value| {
        to_text(python, value).map(|text| text.to_uppercase())
    });
    env.add_filter("capitalize", move |value: &Value| {
        to_text(python, value).map(|text| title(&text, |_| false))
    });
    env.add_filter("title", move |value: &Value| {
        to_text(python, value).map(|text| title(&text, |c| c.is_whitespace() || "-({[<".contains(c)))
    });
    env.add_filter("format", move |value: &Value, rest: Rest<Value>| {
        format(python, FormatStyle::Printf, &to_text(python, value)?, &rest)
    });
    for name in ["default", "d"] {
        env.add_filter(name, |value: Value, rest: Rest<Value>| {
            let (positional, keywords): (&[Value], Kwargs) = from_args(&rest)?;
            let argument = |at: usize, key: &str| positional.get(at).cloned().or(keywords.get::<Value>(key).ok());
            let missing =
                value.is_undefined() || (argument(1, "boolean").is_some_and(|on| on.is_true()) && !value.is_true());
            Ok::<_, Error>(if missing {
                argument(0, "default_value").unwrap_or("".into())
            } else {
                value
            })
        });
    }
    for name in ["length", "count"] {
        env.add_filter(name, |value: &Value| match value.kind() {
            ValueKind::Undefined | ValueKind::Iterable => Ok(value.try_iter()?.count()),
            _ => filters::length(value),
        });
    }
    env.add_filter("first", |value: &Value| {
        Ok::<_, Error>(value.try_iter()?.next().unwrap_or_default())
    });
    env.add_filter("last", |value: &Value| {
        Ok::<_, Error>(value.try_iter()?.last().unwrap_or_default())
    });
    env.add_filter("items", |value: &Value| match value.kind() {
        ValueKind::Undefined => Ok(Value::from(Vec::<Value>::new())),
        _ => filters::items(value),
    });
    let (sort, dictsort) = (
        Value::from_function(filters::sort),
        Value::from_function(filters::dictsort),
    );
    add_with_keywords(env, "sort", sort, &["reverse", "case_sensitive", "attribute"]);
    add_with_keywords(env, "dictsort", dictsort, &["case_sensitive", "by", "reverse"]);
    add_with_keywords(
        env,
        "unique",
        Value::from_function(filters::unique),
        &["case_sensitive", "attribute"],
    );

    // In Jinja2 these give generators, which are true even when they are empty.
    for (name, filter) in [
        ("select", Value::from_function(filters::select)),
        ("reject", Value::from_function(filters::reject)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
        ("map", Value::from_function(filters::map)),
    ] {
        env.add_filter(name, move |state: &State, arguments: Rest<Value>| {
            let items = filter.call(state, &arguments)?;
            Ok::<_, Error>(if items.is_true() {
                items
            } else {
                Value::make_iterable(|| std::iter::from_fn(|| None::<Value>))
            })
        });
    }
}

fn add_tests(env: &mut Environment<'static>) {
    let is_collection = |value: &Value| !matches!(value.kind(), ValueKind::None | ValueKind::Bool | ValueKind::Number);
    env.add_test("iterable", is_collection);
    env.add_test("sequence", is_collection);
    env.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
    });
    env.add_test("callable", |value: &Value| {
        matches!(value.kind(), ValueKind::Plain | ValueKind::Undefined)
    });
    for (name, method) in [("lower", "islower"), ("upper", "isupper")] {
        env.add_test(name, move |state: &State, value: String| {
            Value::from(value)
                .call_method(state, method, &[])
                .map(|result| result.is_true())
        });
    }
}

pub(crate) unsafe fn environment(python: &Python) -> Result<Environment<'static>, Failure> {
    let names: Vec<String> = serde_json::from_slice(python.names.items())?;
    let python = python.call;
    let mut env = Environment::new();
    for name in names.clone() {
        env.add_filter(name.clone(), move |value: &Value, rest: Rest<Value>| {
            call(python, &name, value, &rest)
        });
    }
    add_methods(&mut env, python, names);
    add_operators(&mut env, python);
    add_filters(&mut env, python);
    add_tests(&mut env);
    env.set_formatter(move |out, _, value| Ok(out.write_str(&to_text(python, value)?)?));
    env.add_function("raise_exception", move |message: &Value| {
        Err::<(), _>(invalid(to_text(python, message)?))
    });
    env.add_function("strftime_now", move |format: &Value| {
        call(python, "strftime_now", format, &[])
    });
    env.add_function("cycler", |items: Rest<Value>| globals::cycler(items.0));
    env.add_function("joiner", globals::joiner);
    Ok(env)
}
