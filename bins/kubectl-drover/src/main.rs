//! `kubectl drover`.

fn main() -> std::process::ExitCode {
    drover_plugin::main()
}
