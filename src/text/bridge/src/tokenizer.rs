use std::collections::BTreeMap;
use std::ffi::c_void;

use serde_json::{from_str, from_value, json, Value};
use tokenizers::tokenizer::AddedVocabulary;
use tokenizers::{AddedToken, DecoderWrapper, Model, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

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
unsafe extern "C" fn bridge_tokenizer_describe(tokenizer: &Tokenizer, sink: Sink) -> bool {
    guard(sink, || {
        let added: BTreeMap<_, _> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        let description = json!({"decoder": tokenizer.get_decoder(), "added_tokens": added});
        sink.write(&serde_json::to_vec(&description)?);
        Ok(())
    })
}

#[no_mangle]
unsafe extern "C" fn bridge_tokenizer_configure(tokenizer: &mut Tokenizer, json: Span<u8>, sink: Sink) -> bool {
    guard(sink, || {
        let mut settings: Value = serde_json::from_slice(json.items())?;
        // Some of these borrow from the text that they are read from, so a Value will not do.
        let text_of = |key: &str| settings.get(key).map(Value::to_string);
        if let Some(text) = text_of("normalizer") {
            tokenizer.with_normalizer(from_str::<Option<NormalizerWrapper>>(&text)?);
        }
        if let Some(text) = text_of("pre_tokenizer") {
            tokenizer.with_pre_tokenizer(from_str::<Option<PreTokenizerWrapper>>(&text)?);
        }
        if let Some(text) = text_of("decoder") {
            tokenizer.with_decoder(from_str::<Option<DecoderWrapper>>(&text)?);
        }
        tokenizer.with_added_vocabulary(AddedVocabulary::new());
        tokenizer.add_tokens(&from_value::<Vec<AddedToken>>(settings["added_tokens"].take())?);
        tokenizer.set_encode_special_tokens(settings["split_special_tokens"] == true);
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
