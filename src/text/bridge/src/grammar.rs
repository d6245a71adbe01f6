use std::sync::Arc;

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::memory::Meter;
use crate::{create, destroy, guard, Sink, Span};

#[no_mangle]
unsafe extern "C" fn bridge_vocabulary_new(
    tokens: Span<Span<u8>>,
    end_tokens: Span<u32>,
    handle: *mut *mut ParserFactory,
    sink: Sink,
) -> bool {
    create(handle, sink, || {
        let words: Vec<Vec<u8>> = tokens.items().iter().map(|token| token.items().to_vec()).collect();
        let first_end = end_tokens.items().first().ok_or("the model has no end token")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len().try_into()?, *first_end), &words);
        let env: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(end_tokens.items())));
        let mut factory = ParserFactory::new_simple(&env)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    })
}

#[no_mangle]
unsafe extern "C" fn bridge_vocabulary_free(factory: *mut ParserFactory) {
    destroy(factory);
}

#[no_mangle]
unsafe extern "C" fn bridge_matcher_new(
    factory: &ParserFactory,
    grammars: Span<u8>,
    meter: Meter,
    handle: *mut *mut Matcher,
    sink: Sink,
) -> bool {
    create(handle, sink, || {
        meter.watch(|| {
            let parser = factory.create_parser(serde_json::from_slice(grammars.items())?)?;
            Ok(Matcher::new(Ok(parser)))
        })
    })
}

#[no_mangle]
unsafe extern "C" fn bridge_matcher_clone(
    matcher: &Matcher,
    meter: Meter,
    handle: *mut *mut Matcher,
    sink: Sink,
) -> bool {
    create(handle, sink, || Ok(meter.watch(|| matcher.deep_clone())))
}

#[no_mangle]
unsafe extern "C" fn bridge_matcher_free(matcher: *mut Matcher) {
    destroy(matcher);
}

#[no_mangle]
unsafe extern "C" fn bridge_matcher_advance(
    matcher: &mut Matcher,
    tokens: Span<u32>,
    meter: Meter,
    sink: Sink,
) -> bool {
    guard(sink, || {
        meter.watch(|| {
            for token in tokens.items() {
                matcher.consume_token(*token)?;
            }
            sink.write(matcher.compute_mask_or_eos()?.as_slice());
            Ok(())
        })
    })
}
