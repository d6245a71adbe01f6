//! A C interface to the crates that define how checkpoints tokenize, render chats and constrain output.
//!
//! `../bridge.h` declares it and states its contract, which is the safety contract of every function here.

// The one unstable feature, which RUSTC_BOOTSTRAP=nibble_bridge allows to this crate alone.
#![feature(alloc_error_hook)]

mod grammar;
mod jinja2;
mod memory;
mod template;
mod tokenizer;

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Items that C++ lends for the length of a call.
#[repr(C)]
struct Span<T> {
    data: *const T,
    size: usize,
}

impl<T> Span<T> {
    fn of(items: &[T]) -> Self {
        Span {
            data: items.as_ptr(),
            size: items.len(),
        }
    }

    unsafe fn items(&self) -> &[T] {
        if self.size == 0 {
            &[]
        } else {
            std::slice::from_raw_parts(self.data, self.size)
        }
    }
}

impl Span<u8> {
    unsafe fn text(&self) -> Result<&str, Failure> {
        Ok(std::str::from_utf8(self.items())?)
    }
}

/// Where a function writes its result, or its error message.
#[repr(C)]
#[derive(Clone, Copy)]
struct Sink {
    target: *mut c_void,
    assign: unsafe extern "C" fn(*mut c_void, Span<u8>),
}

impl Sink {
    unsafe fn write<T>(self, items: &[T]) {
        let bytes = Span {
            data: items.as_ptr().cast(),
            size: size_of_val(items),
        };
        (self.assign)(self.target, bytes);
    }
}

/// Runs `body`, and reports its error or its panic to `sink`.
unsafe fn guard(sink: Sink, body: impl FnOnce() -> Result<(), Failure>) -> bool {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        // The default hook would print the message, which may quote a prompt. llguidance's, which it installs on first
        // use, would put a backtrace in the message.
        let _ = llguidance::panic_utils::catch_unwind(|| Ok(()));
        panic::set_hook(Box::new(|_| {}));
        memory::panic_when_out_of_memory();
    });

    let message = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return true,
        Ok(Err(error)) => error.to_string(),
        Err(payload) => llguidance::panic_utils::mk_panic_error(&payload),
    };
    sink.write(message.as_bytes());
    false
}

unsafe fn create<T>(handle: *mut *mut T, sink: Sink, make: impl FnOnce() -> Result<T, Failure>) -> bool {
    guard(sink, || {
        *handle = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

unsafe fn destroy<T>(handle: *mut T) {
    let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(Box::from_raw(handle))));
}
