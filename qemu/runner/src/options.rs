//! `lint::options`: the module's table has every option and control message of the kernel's headers,
//! by the kernel's number.

use std::collections::BTreeMap;
use std::fs;

use crate::report::{ensure, Verdict};

const TABLE: &str = "rust/module/stream/needs.rs";
const UAPI: &str = "/kernels/source/include/uapi";

/// Each level with its header, and how its names begin.
const LEVELS: [(&str, &str, &[&str]); 4] = [
    ("SOL_SOCKET", "asm-generic/socket.h", &["SO_", "SCM_"]),
    ("SOL_TCP", "linux/tcp.h", &["TCP_"]),
    ("SOL_IP", "linux/in.h", &["IP_", "MCAST_"]),
    ("SOL_IPV6", "linux/in6.h", &["IPV6_"]),
];

/// How the names begin that look like options, and are values or sizes.
const VALUES: [&str; 12] = [
    "TCP_MSS_",
    "TCP_REPAIR_ON",
    "TCP_REPAIR_OFF",
    "TCP_MD5SIG_MAXKEYLEN",
    "TCP_AO_MAXKEYLEN",
    "IP_PMTUDISC_",
    "IP_DEFAULT_",
    "MCAST_EXCLUDE",
    "MCAST_INCLUDE",
    "IPV6_FL_",
    "IPV6_TLV_",
    "IPV6_PMTUDISC_",
];

/// The names that a header defines as decimal numbers. Flags are hexadecimal, and aliases are names.
fn defined(header: &str) -> impl Iterator<Item = (&str, u32)> {
    header.lines().filter_map(|line| {
        let mut words = line.trim_start().strip_prefix('#')?.split_whitespace();
        (words.next()? == "define").then_some((words.next()?, words.next()?.parse().ok()?))
    })
}

/// Each `NAME = NUMBER` of the table, under the last `LEVEL {` before it.
fn listed(table: &str) -> BTreeMap<(&str, &str), u32> {
    let code = table.lines().filter_map(|line| line.split("//").next());
    let words: Vec<_> = code.flat_map(|line| line.split([' ', ',', ';'])).collect();
    let (mut level, mut rows) = ("", BTreeMap::new());
    for window in words.windows(3) {
        match *window {
            [name, "{", _] => level = name,
            [name, "=", number] => rows.extend(number.parse().map(|it: u32| ((level, name), it))),
            _ => {}
        }
    }
    rows
}

fn faults(table: &str, level: &str, header: &str, prefixes: &[&str]) -> Vec<String> {
    let begins = |name: &str, prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it));
    let rows = listed(table);
    defined(header)
        .filter(|(name, _)| begins(name, prefixes) && !begins(name, &VALUES))
        .filter(|&(name, number)| rows.get(&(level, name)) != Some(&number))
        .map(|(name, number)| format!("{TABLE} lacks {name} = {number} under {level}"))
        .collect()
}

pub fn check() -> Verdict {
    let read = |path: &str| fs::read_to_string(path).map_err(|error| format!("{path}: {error}"));
    let (table, mut all) = (read(TABLE)?, Vec::new());
    for (level, path, prefixes) in LEVELS {
        let header = read(&format!("{UAPI}/{path}"))?;
        ensure(!faults("", level, &header, prefixes).is_empty(), format!("{path} has no option"))?;
        all.extend(faults(&table, level, &header, prefixes));
    }
    ensure(all.is_empty(), all.join("\n"))
}

#[cfg(test)]
mod tests {
    const HEADER: &str = "#define TCP_A 1\n# define TCP_B\t2 /* b */\n#define TCP_C TCP_B\n\
        #define TCP_MSS_X 536\n#define TCP_FLAG 0x1";

    fn count(table: &str) -> usize {
        super::faults(table, "SOL_TCP", HEADER, &["TCP_"]).len()
    }

    #[test]
    fn wants_the_name_the_number_and_the_level() {
        assert_eq!(count("SOL_TCP {\n Inert => TCP_A = 1,\n TCP_B = 2;\n}"), 0);
        assert_eq!(count("SOL_TCP {\n Inert => TCP_A = 1; // TCP_B = 2;\n}"), 1);
        assert_eq!(count("SOL_TCP {\n Inert => TCP_A = 1, TCP_B = 3;\n}"), 1);
        assert_eq!(count("SOL_IP {\n Inert => TCP_A = 1, TCP_B = 2;\n}"), 2);
    }
}
