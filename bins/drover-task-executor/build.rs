//! Links the executor statically against glibc, because pods copy it into arbitrary images.
//!
//! Cargo cannot set `crt-static` for one package, and `cargo rustc` would relink the file after
//! each `cargo build` or `cargo test`. This script therefore shadows the shared libraries that
//! rustc asks for with linker scripts that name the static archives.

use std::{env, fs, io, path::PathBuf};

const ARCHIVES: [(&str, &str); 7] = [
    ("c", "libc.a libgcc_eh.a libgcc.a"),
    ("dl", "libdl.a"),
    ("gcc_s", "libgcc_eh.a libgcc.a"),
    ("m", "libm.a"),
    ("pthread", "libpthread.a"),
    ("rt", "librt.a"),
    ("util", "libutil.a"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("OS") != "linux" || target("ENV") != "gnu" || target("FEATURE").contains("crt-static")
    {
        return Ok(());
    }
    let scripts = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for (library, archives) in ARCHIVES {
        fs::write(
            scripts.join(format!("lib{library}.so")),
            format!("GROUP({archives})\n"),
        )?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", scripts.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    Ok(())
}
