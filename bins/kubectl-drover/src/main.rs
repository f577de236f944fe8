//! `kubectl drover`, the kubectl plugin for Drover's custom resources.

fn main() -> std::process::ExitCode {
    drover_plugin::main()
}
