//! The decision about each socket of one program, and carrying it out.

use std::ffi::{c_int, CStr};
use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use nix::errno::Errno;
use sdp_abi::{SDP_MODE_AUTO, SDP_MODE_BOTH, SDP_MODE_NATIVE, SDP_MODE_STRICT, SDP_MODE_TCP};
use sdp_rules::{LogSettings, Role, Rule, Transport};
use socket2::SockRef;

use crate::log::FileId;
use crate::{ulp, Level, Log, Mode, Settings};

/// For how many seconds a missing module is not asked for again. Each time that root asks, the
/// kernel runs `modprobe`.
const ABSENCE_SECONDS: u64 = 10;

/// When the module was last found missing.
static ABSENT_AT: AtomicU64 = AtomicU64::new(0);
/// Whether the complaints about the settings have been made.
static COMPLAINED: AtomicBool = AtomicBool::new(false);

/// The mode forbids TCP and the socket cannot have SDP, so the program's call must fail.
#[derive(Debug)]
pub struct Refusal;

impl Refusal {
    /// What the call fails with.
    pub const ERRNO: c_int = libc::EPROTONOSUPPORT;
}

/// The settings as they apply to one program.
pub struct Policy {
    mode: Mode,
    program: String,
    /// Those that name the program.
    rules: Vec<Rule>,
    /// Whether the first datagram rule that names it says `sdp`.
    moves_datagrams: bool,
    log: LogSettings,
    complaints: Vec<(Level, String)>,
    stderr: Option<FileId>,
}

impl Policy {
    /// The policy for a program, by its `argv[0]`.
    pub fn new(settings: &Settings, invoked_as: &CStr) -> Self {
        let start = invoked_as.to_bytes().iter().rposition(|&c| c == b'/').map_or(0, |at| at + 1);
        let name = &invoked_as[start..];
        let rules = settings.file.rules.iter().filter(|rule| rule.program.matches(name));
        let datagram_rule =
            settings.file.datagram_rules.iter().find(|rule| rule.program.matches(name));
        Self {
            moves_datagrams: datagram_rule.is_some_and(|rule| rule.uses_sdp),
            mode: settings.mode,
            program: name.to_string_lossy().replace(char::is_control, "?"),
            rules: rules.cloned().collect(),
            log: settings.file.log.clone(),
            complaints: settings.complaints.clone(),
            stderr: settings.stderr,
        }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether the program's UDP sockets are to be SDP's. No mode implies that, since a plain UDP
    /// peer cannot read what they send.
    pub fn moves_datagrams(&self) -> bool {
        self.moves_datagrams
    }

    /// Says what follows when there is no module to make such a socket: UDP, or a refusal.
    pub fn lack_datagrams(&self, log: &Log) -> Result<(), Refusal> {
        let cause = explain(Errno::ENOENT);
        if self.mode.forbids_tcp() {
            let mode = self.mode.name();
            log.write(Level::Error, format_args!("no UDP socket in {mode} mode: {cause}"));
            return Err(Refusal);
        }
        log.write(Level::Warning, format_args!("datagram socket: staying on UDP: {cause}"));
        Ok(())
    }

    /// The log of a process that runs the program, and whose descriptor 2 is `stderr`.
    pub fn log<'a>(&'a self, pid: u32, stderr: Option<BorrowedFd<'a>>) -> Log<'a> {
        Log { settings: &self.log, program: &self.program, pid, stderr: stderr.zip(self.stderr) }
    }

    /// Whether the rules keep the program on TCP whatever the address.
    pub fn is_tcp_only(&self) -> bool {
        let only_tcp = |role| {
            let mut rules = self.rules.iter().filter(|rule| rule.role == role);
            rules
                .find(|rule| rule.transport != Transport::Tcp || rule.endpoint.is_everything())
                .is_some_and(|rule| rule.transport == Transport::Tcp)
        };
        !self.mode.forbids_tcp() && only_tcp(Role::Server) && only_tcp(Role::Client)
    }

    /// Keeps a socket from ever carrying payload over TCP, if the mode forbids that. This is for
    /// the ways of connecting that show us no address: Fast Open and io_uring.
    pub fn guard(&self, log: &Log, socket: BorrowedFd) -> Result<(), Refusal> {
        if !self.mode.forbids_tcp() || !ulp::is_tcp(socket) || ulp::mode(socket).is_ok() {
            return Ok(());
        }
        self.apply(socket, self.socket_mode(None)).map_err(|error| {
            let (mode, cause) = (self.mode.name(), explain(error));
            log.write(Level::Error, format_args!("no TCP socket in {mode} mode: {cause}"));
            Refusal
        })
    }

    /// Prepares a socket for `connect()`.
    pub fn connect(&self, log: &Log, socket: BorrowedFd, to: SocketAddr) -> Result<(), Refusal> {
        if !ulp::is_tcp(socket) {
            return Ok(());
        }
        self.steer(log, socket, Role::Client, to)
    }

    /// Does that in one system call, if there is nothing to choose and nothing to say. Returns
    /// whether it did. Only a TCP socket that has no upper-layer protocol accepts ours.
    pub fn connect_quickly(&self, socket: BorrowedFd) -> bool {
        self.mode == Mode::Auto
            && self.rules.iter().all(|rule| rule.role != Role::Client)
            && self.log.min_level > Level::Summary as u32
            && COMPLAINED.load(Relaxed)
            && self.attach(socket).is_ok()
    }

    /// Prepares a socket for `listen()`, or takes over one that listens already.
    pub fn listen(&self, log: &Log, socket: BorrowedFd) -> Result<(), Refusal> {
        match SockRef::from(&socket).local_addr().ok().and_then(|local| local.as_socket()) {
            Some(local) if ulp::is_tcp(socket) => self.steer(log, socket, Role::Server, local),
            _ => Ok(()),
        }
    }

    /// Takes over an inherited descriptor, if it is a TCP listener.
    pub fn adopt(&self, log: &Log, inherited: BorrowedFd) -> Result<(), Refusal> {
        match SockRef::from(&inherited).is_listener() {
            Ok(true) => self.listen(log, inherited),
            _ => Ok(()),
        }
    }

    fn steer(
        &self,
        log: &Log,
        socket: BorrowedFd,
        role: Role,
        address: SocketAddr,
    ) -> Result<(), Refusal> {
        if !COMPLAINED.swap(true, Relaxed) {
            self.complaints.iter().for_each(|(level, message)| log.complain(*level, message));
            let (mode, rules) = (self.mode.name(), self.rules.len());
            log.write(Level::Debug, format_args!("{mode} mode, {rules} rules for this program"));
        }
        let call = if role == Role::Client { "connect to" } else { "listen on" };
        let say = |level, outcome: std::fmt::Arguments<'_>| {
            log.write(level, format_args!("{call} {address}: {outcome}"));
        };
        say(Level::Call, format_args!("called"));

        let rule = self.rules.iter().filter(|rule| rule.role == role).find(|rule| {
            say(Level::Comparison, format_args!("trying line {}: {rule}", rule.line));
            rule.endpoint.contains(address)
        });
        match rule {
            Some(rule) => say(Level::Verdict, format_args!("line {} matches", rule.line)),
            None => say(Level::Verdict, format_args!("no rule matches")),
        }

        let mode = self.socket_mode(rule.map(|rule| rule.transport));
        let cause = match self.apply(socket, mode) {
            Ok(()) => {
                say(Level::Summary, format_args!("{}", describe(mode)));
                return Ok(());
            }
            // The call itself is about to say so.
            Err(Errno::EISCONN) if role == Role::Client => return Ok(()),
            Err(error) => explain(error),
        };
        if self.mode.forbids_tcp() {
            say(Level::Error, format_args!("refused in {} mode: {cause}", self.mode.name()));
            return Err(Refusal);
        }
        say(Level::Warning, format_args!("staying on TCP: {cause}"));
        Ok(())
    }

    /// The `SDP_MODE` for a socket, given what its rule says.
    fn socket_mode(&self, rule: Option<Transport>) -> c_int {
        match (self.mode, rule) {
            (Mode::Native, _) | (_, Some(Transport::Sdp)) => SDP_MODE_NATIVE,
            (Mode::Strict, _) => SDP_MODE_STRICT,
            (Mode::Auto, Some(Transport::Tcp)) => SDP_MODE_TCP,
            (Mode::Auto, Some(Transport::Both)) => SDP_MODE_BOTH,
            // Native connections bypass the firewall, so they take a rule.
            (Mode::Auto, None) => SDP_MODE_AUTO,
        }
    }

    fn apply(&self, socket: BorrowedFd<'_>, wanted: c_int) -> Result<(), Errno> {
        match ulp::mode(socket) {
            // A program that has made a socket strict itself is not overruled by a laxer policy.
            Ok(SDP_MODE_STRICT) if wanted != SDP_MODE_NATIVE => return Ok(()),
            // Setting even the same mode makes it the program's own, which `sdp disable` leaves.
            Ok(_) => {}
            Err(_) if wanted == SDP_MODE_TCP && !has_choices() => return Ok(()),
            Err(_) if wanted == SDP_MODE_AUTO => return self.attach(socket),
            Err(_) => self.attach(socket)?,
        }
        ulp::set_mode(socket, wanted)
    }

    fn attach(&self, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let absent_at = ABSENT_AT.load(Relaxed);
        if absent_at != 0 && now().abs_diff(absent_at) < ABSENCE_SECONDS && !self.mode.forbids_tcp()
        {
            return Err(Errno::ENOENT);
        }
        ulp::attach(socket).inspect_err(|&error| {
            if error == Errno::ENOENT {
                ABSENT_AT.store(now(), Relaxed);
            }
        })
    }
}

/// Whether `sdp enable` may cover a socket that is left alone.
fn has_choices() -> bool {
    File::open("/proc/net/sdp_choices").and_then(|mut file| file.read_exact(&mut [0])).is_ok()
}

fn explain(error: Errno) -> &'static str {
    match error {
        Errno::ENOENT => "the sdp module is not loaded",
        Errno::EEXIST => "the socket has another upper-layer protocol",
        _ => error.desc(),
    }
}

fn describe(mode: c_int) -> &'static str {
    match mode {
        SDP_MODE_STRICT => "strict upgrade",
        SDP_MODE_NATIVE => "native SDP",
        SDP_MODE_BOTH => "upgrade or native SDP",
        SDP_MODE_TCP => "TCP",
        _ => "upgrade",
    }
}

#[cfg(test)]
mod tests {
    use sdp_rules::RuleFile;

    use super::*;

    fn policy(mode: Mode, rules: &str) -> Policy {
        let file = RuleFile::parse(rules.as_bytes());
        Policy::new(&Settings { mode, file, complaints: Vec::new(), stderr: None }, c"/bin/curl")
    }

    #[test]
    fn no_rule_lets_a_demanding_mode_use_tcp() {
        use Transport::*;
        let modes = |mode| {
            [None, Some(Both), Some(Tcp), Some(Sdp)].map(|rule| policy(mode, "").socket_mode(rule))
        };
        let (strict, native) = (SDP_MODE_STRICT, SDP_MODE_NATIVE);
        assert_eq!(modes(Mode::Auto), [SDP_MODE_AUTO, SDP_MODE_BOTH, SDP_MODE_TCP, native]);
        assert_eq!(modes(Mode::Strict), [strict, strict, strict, native]);
        assert_eq!(modes(Mode::Native), [native; 4]);
    }

    #[test]
    fn only_a_datagram_rule_moves_datagrams() {
        let moves = |mode, rules| policy(mode, rules).moves_datagrams();
        assert!(!moves(Mode::Native, "use sdp server * *:*\nuse sdp client * *:*"));
        assert!(moves(Mode::Auto, "use udp datagram wget\nuse sdp datagram cu*"));
        assert!(!moves(Mode::Auto, "use udp datagram curl\nuse sdp datagram *"));
        assert!(!moves(Mode::Strict, "use sdp datagram wget"));
    }

    #[test]
    fn a_program_is_tcp_only_when_no_address_escapes() {
        let both_roles = "use tcp server curl *:*\nuse tcp client cur? *:*\n";
        assert!(policy(Mode::Auto, both_roles).is_tcp_only());
        assert!(!policy(Mode::Strict, both_roles).is_tcp_only());
        assert!(!policy(Mode::Auto, &both_roles.replace("cur?", "wget")).is_tcp_only());
        assert!(!policy(Mode::Auto, &both_roles.replace(":*", ":80")).is_tcp_only());
        assert!(!policy(Mode::Auto, &format!("use sdp client * *:1\n{both_roles}")).is_tcp_only());
    }
}
