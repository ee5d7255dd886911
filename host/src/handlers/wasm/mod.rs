//! Plugins: WebAssembly components in the plugins folder, loaded and isolated by wasmtime.

mod bindings;
mod cache;
mod convert;
mod declarations;
mod folder;
mod guest;
mod http;
mod imports;
mod loader;
mod output;
mod sandbox;
pub mod scaffold;
mod settings_schema;
pub mod sharing;

pub use folder::{FolderEntry, PluginFolder};
pub use guest::Described;
pub use loader::{CompiledPlugin, PluginLoader};
