use std::ffi::c_void;

use tokenizers::{AddedToken, Model, Tokenizer};

use crate::{create, destroy, guard, Sink, Span};

#[no_mangle]
unsafe extern "C" fn bridge_tokenizer_new(json: Span<u8>, handle: *mut *mut Tokenizer, sink: Sink) -> bool {
    create(handle, sink, || {
        let mut tokenizer = Tokenizer::from_bytes(json.items())?;
        tokenizer.with_truncation(None)?;
        tokenizer.with_padding(None);
        Ok(tokenizer)
    })
}

#[no_mangle]
unsafe extern "C" fn bridge_tokenizer_free(tokenizer: *mut Tokenizer) {
    destroy(tokenizer);
}

#[no_mangle]
unsafe extern "C" fn bridge_tokenizer_add(tokenizer: &mut Tokenizer, json: Span<u8>, sink: Sink) -> bool {
    guard(sink, || {
        tokenizer.add_tokens(&serde_json::from_slice::<Vec<AddedToken>>(json.items())?);
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn bridge_tokenizer_decoder(tokenizer: &Tokenizer, sink: Sink) -> bool {
    guard(sink, || {
        sink.write(&serde_json::to_vec(&tokenizer.get_decoder())?);
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn bridge_tokenizer_list(
    tokenizer: &Tokenizer,
    target: *mut c_void,
    visit: unsafe extern "C" fn(target: *mut c_void, id: u32, spelling: Span<u8>, added: bool, special: bool),
    sink: Sink,
) -> bool {
    guard(sink, || {
        for (spelling, id) in tokenizer.get_model().get_vocab() {
            visit(target, id, Span::of(spelling.as_bytes()), false, false);
        }
        for (id, token) in tokenizer.get_added_tokens_decoder() {
            visit(target, id, Span::of(token.content.as_bytes()), true, token.special);
        }
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn bridge_tokenizer_encode(tokenizer: &Tokenizer, text: Span<u8>, special: bool, sink: Sink) -> bool {
    guard(sink, || {
        sink.write(tokenizer.encode_fast(text.text()?, special)?.get_ids());
        Ok(())
    })
}
