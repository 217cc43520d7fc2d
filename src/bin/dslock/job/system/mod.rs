//! What differs between operating systems: listing, naming and adopting processes, and a file to lock for each.

cfg_select! {
    target_os = "linux" => {
        mod linux;
        pub use self::linux::*;
    }
    _ => {
        mod other;
        pub use self::other::*;
    }
}

#[cfg(test)]
mod tests {
    use nix::unistd::Pid;

    #[test]
    fn a_process_has_a_start_time_that_stays_the_same() {
        let [first, second] = [(); 2].map(|()| super::process(Pid::this()).unwrap());
        assert_eq!(first.parent, Pid::parent());
        assert_ne!(first.started, 0);
        assert_eq!(first.started, second.started);
    }
}
