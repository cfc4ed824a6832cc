//! Redis's own count of its work, through its Unix socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{ensure, Context, Result};

use super::{eventually, PATIENCE, START_UP};

/// How often Redis is asked for its count. Each asking costs as much as a request or two.
const GLANCE: Duration = Duration::from_millis(50);

struct Redis(BufReader<UnixStream>);

impl Redis {
    fn open(socket: &str) -> Result<Self> {
        let mut stream = None;
        eventually("Redis's Unix socket", START_UP, || {
            stream = UnixStream::connect(socket).ok();
            Ok(stream.is_some())
        })?;
        let stream = stream.expect("it has connected");
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Sends a command, and returns the first line of the reply.
    fn ask(&mut self, command: &str) -> Result<String> {
        self.0.get_mut().write_all(format!("{command}\r\n").as_bytes())?;
        let mut head = String::new();
        self.0.read_line(&mut head)?;
        ensure!(head.starts_with(['+', '$']), "Redis answers {command} with {head:?}");
        Ok(head)
    }

    /// Some fields of INFO, all from one moment.
    fn info<const N: usize>(&mut self, fields: [&str; N]) -> Result<[u64; N]> {
        let length: usize = self.ask("INFO server clients stats")?[1..].trim().parse()?;
        let mut text = vec![0; length + "\r\n".len()];
        self.0.read_exact(&mut text)?;
        let (text, mut values) = (String::from_utf8(text)?, [0; N]);
        for (field, value) in fields.into_iter().zip(&mut values) {
            let found = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
            *value = found.with_context(|| format!("INFO has no {field}"))?.parse()?;
        }
        Ok(values)
    }
}

/// Also sets the key that `redis-benchmark` asks for, so that a GET finds a value.
pub fn await_clients(socket: &str, clients: u64) -> Result<()> {
    let mut redis = Redis::open(socket)?;
    redis.ask("SET key:__rand_int__ xxx")?;
    eventually("every client", PATIENCE, || Ok(redis.info(["connected_clients"])?[0] > clients))?;
    count(socket, 4 * clients).map(drop)
}

/// Waits for at least so many more requests, and returns how many came in how many microseconds.
pub fn count(socket: &str, requests: u64) -> Result<(u64, u64)> {
    const FIELDS: [&str; 2] = ["total_commands_processed", "server_time_usec"];
    let (mut redis, start) = (Redis::open(socket)?, Instant::now());
    let (first, mut own) = (redis.info(FIELDS)?, 0);
    loop {
        thread::sleep(GLANCE);
        let last = redis.info(FIELDS)?;
        own += 1;
        let served = last[0] - first[0] - own;
        if served >= requests {
            return Ok((served, last[1] - first[1]));
        }
        ensure!(start.elapsed() < PATIENCE, "Redis served only {served} of {requests} requests");
    }
}
