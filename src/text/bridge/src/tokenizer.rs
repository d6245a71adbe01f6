use std::collections::BTreeMap;
use std::ffi::c_void;

use serde_json::{from_str, from_value, json, Value};
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::tokenizer::AddedVocabulary;
use tokenizers::{truncate_encodings, PostProcessor, TruncationDirection, TruncationParams};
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
        if settings["lowercase"] == true {
            let steps = [Some(Lowercase.into()), tokenizer.get_normalizer().cloned()];
            tokenizer.with_normalizer(Some(Sequence::new(steps.into_iter().flatten().collect())));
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

#[repr(C)]
struct Fitting {
    max_tokens: usize,
    cut_left: bool,
    special: bool,
}

#[no_mangle]
unsafe extern "C" fn bridge_tokenizer_encode_to_fit(
    tokenizer: &Tokenizer,
    texts: Span<Span<u8>>,
    fitting: Fitting,
    sink: Sink,
) -> bool {
    guard(sink, || {
        let encode = |text: &Span<u8>| tokenizer.encode_fast(text.text()?, false);
        let first = encode(&texts.items()[0])?;
        let second = texts.items().get(1).map(encode).transpose()?;
        let frame = tokenizer.get_post_processor().filter(|_| fitting.special);
        let added = frame.map_or(0, |frame| frame.added_tokens(second.is_some()));
        let params = TruncationParams {
            max_length: fitting.max_tokens.saturating_sub(added),
            direction: match fitting.cut_left {
                true => TruncationDirection::Left,
                false => TruncationDirection::Right,
            },
            ..Default::default()
        };
        let (mut first, mut second) = truncate_encodings(first, second, &params)?;
        // Otherwise each part that was cut from one text would be paired with each of the other's.
        first.take_overflowing();
        if let Some(second) = &mut second {
            second.take_overflowing();
            second.set_type_ids(vec![1; second.len()]);
        }
        let whole = tokenizer.post_process(first, second, fitting.special)?;
        sink.write(&[whole.get_ids(), whole.get_type_ids()].concat());
        Ok(())
    })
}
