//! `redlite completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

/// Print a script that completes commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(redlite completions bash)
  redlite completions zsh > ~/.zfunc/_redlite
  redlite completions fish > ~/.config/fish/completions/redlite.fish")]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args) -> Result<()> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "redlite", &mut script);
    Ok(crate::terminal::write(String::from_utf8(script)?)?)
}
