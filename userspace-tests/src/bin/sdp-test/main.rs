//! Runs the guest tests: `qemu/run -- sdp-test [FILTER...]`.

use std::num::NonZeroUsize;
use std::process::ExitCode;

use lexopt::prelude::*;
use sdp_tests::fixture::{self, Provider};
use sdp_tests::harness::{self, audit, Selection, Tally};
use sdp_tests::{suites, Registry};

const USAGE: &str = "\
usage: sdp-test [OPTION]... [FILTER]...

Runs the tests whose names contain a FILTER, or all.

  --provider rxe|siw  the RDMA devices to test over (siw needs the debug kernel)
  --soak              the long tests in place of the ordinary ones
  --skip TEXT         leave out the tests whose names contain TEXT
  --audit             afterwards unload the module, and check that nothing is left of it
  --jobs N            how many tests may run at once (the default is 4)
  --verbose           show the output of tests that pass too
  --list              print the names, and run nothing";

struct Options {
    selection: Selection,
    jobs: usize,
    audit: bool,
    verbose: bool,
    list: bool,
}

fn parse_options() -> Result<Options, lexopt::Error> {
    let selection = Selection {
        kernel: fixture::kernel(),
        provider: fixture::provider(),
        icount: fixture::counts_instructions(),
        soak: false,
        filters: Vec::new(),
        skips: Vec::new(),
    };
    let mut options = Options { selection, jobs: 4, audit: false, verbose: false, list: false };
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("provider") => {
                options.selection.provider = match parser.value()?.string()?.as_str() {
                    "rxe" => Provider::Rxe,
                    "siw" => Provider::Siw,
                    other => return Err(format!("no provider is called '{other}'").into()),
                }
            }
            Long("soak") => options.selection.soak = true,
            Long("skip") => options.selection.skips.push(parser.value()?.string()?),
            Long("jobs") | Short('j') => {
                options.jobs = parser.value()?.parse::<NonZeroUsize>()?.get();
            }
            Long("audit") => options.audit = true,
            Long("verbose") | Short('v') => options.verbose = true,
            Long("list") => options.list = true,
            Long("help") | Short('h') => {
                println!("{USAGE}");
                std::process::exit(0);
            }
            Value(filter) => options.selection.filters.push(filter.string()?),
            _ => return Err(argument.unexpected()),
        }
    }
    Ok(options)
}

fn run(options: &Options) -> Result<ExitCode, String> {
    let mut registry = Registry::default();
    suites::register(&mut registry, options.selection.kernel, options.selection.provider);
    let tests = registry.select(&options.selection);
    if options.list {
        tests.iter().for_each(|test| println!("{}", test.name()));
        return Ok(ExitCode::SUCCESS);
    }
    if std::env::var_os("SDP_MODULE").is_none() {
        return Err("these tests run only in a guest: qemu/run -- sdp-test".into());
    }
    if tests.is_empty() {
        return Err("no test of that name applies to this kernel, provider and clock".into());
    }
    if options.selection.provider != fixture::provider() {
        fixture::rebuild_network(options.selection.provider);
    }
    fixture::module::set_up();

    let mut tally = Tally::default();
    harness::run(&tests, options.jobs, options.verbose, &mut tally);
    if options.audit {
        harness::run(&audit::checks().all(), 1, options.verbose, &mut tally);
    }
    Ok(tally.finish())
}

fn main() -> ExitCode {
    let options = parse_options().map_err(|error| format!("{error}\n\n{USAGE}"));
    match options.and_then(|options| run(&options)) {
        Ok(status) => status,
        Err(message) => {
            eprintln!("sdp-test: {message}");
            ExitCode::from(2)
        }
    }
}
