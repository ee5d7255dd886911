//! The host's side of `wit/`, generated.

wasmtime::component::bindgen!({
    path: "wit",
    world: "plugin",
    imports: { default: async | trappable },
    exports: { default: async },
    with: {
        "pritok:plugin/host.context": crate::plugins::imports::Context,
        "pritok:plugin/host.cursor": crate::plugins::imports::OpenCursor,
    },
});

pub use self::pritok::plugin::{host, types};
