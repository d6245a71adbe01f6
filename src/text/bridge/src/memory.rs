//! Makes an allocation that fails end its call, where Rust would end the process, and lets a call's caller refuse one.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};

/// Hears of the bytes that a call takes, or gives back if negative, and says whether it may have them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Meter {
    target: *mut c_void,
    charge: unsafe extern "C" fn(*mut c_void, isize) -> bool,
}

thread_local! {
    static METER: Cell<Option<Meter>> = const { Cell::new(None) };
    static STARTING_PANIC: Cell<bool> = const { Cell::new(false) };
}

impl Meter {
    pub fn watch<T>(self, body: impl FnOnce() -> T) -> T {
        struct Stop;
        impl Drop for Stop {
            fn drop(&mut self) {
                METER.set(None);
            }
        }
        METER.set(Some(self));
        let _stop = Stop;
        body()
    }
}

unsafe fn charge(bytes: isize) -> bool {
    // A second panic, during the first, would abort.
    METER.get().is_none_or(|meter| (meter.charge)(meter.target, bytes)) || std::thread::panicking()
}

/// With what malloc adds to a block.
fn cost(layout: Layout) -> isize {
    (layout.size() as isize).saturating_add(16)
}

/// A panic needs two small blocks of its own, at the moment when the system has none.
type Spare = [u128; 8];
static mut SPARES: [Spare; 64] = [[0; 8]; 64];
static SPARES_IN_USE: AtomicU64 = AtomicU64::new(0);

unsafe fn take_spare(layout: Layout) -> *mut u8 {
    let fits = layout.size() <= size_of::<Spare>() && layout.align() <= align_of::<Spare>();
    if fits && (STARTING_PANIC.get() || std::thread::panicking()) {
        for index in 0..64 {
            if SPARES_IN_USE.fetch_or(1 << index, Ordering::Acquire) & (1 << index) == 0 {
                return (&raw mut SPARES).cast::<Spare>().add(index).cast();
            }
        }
    }
    null_mut()
}

fn spare_index(block: *mut u8) -> Option<usize> {
    let index = block.addr().wrapping_sub((&raw const SPARES).addr()) / size_of::<Spare>();
    (index < 64).then_some(index)
}

struct Metered;

unsafe impl GlobalAlloc for Metered {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !charge(cost(layout)) {
            return null_mut();
        }
        let block = System.alloc(layout);
        if block.is_null() {
            return take_spare(layout);
        }
        block
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if spare_index(block).is_some() {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            return moved;
        }
        if !charge(size as isize - layout.size() as isize) {
            return null_mut();
        }
        System.realloc(block, layout, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        charge(-cost(layout));
        if let Some(index) = spare_index(block) {
            SPARES_IN_USE.fetch_and(!(1 << index), Ordering::Release);
        } else {
            System.dealloc(block, layout);
        }
    }
}

#[global_allocator]
static ALLOCATOR: Metered = Metered;

/// An allocator may not unwind, but this hook may.
pub fn panic_when_out_of_memory() {
    std::alloc::set_alloc_error_hook(|_| {
        METER.set(None);
        STARTING_PANIC.set(true);
        let payload = Box::new("out of memory");
        STARTING_PANIC.set(false);
        std::panic::resume_unwind(payload)
    });
}
