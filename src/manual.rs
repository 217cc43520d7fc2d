//! The manual. Start with the [recipes], or with [locks].

macro_rules! pages {
    ($($page:ident),+) => {$(
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        #[doc = concat!("\n<script>", include_str!("../docs/rustdoc.js"), "</script>")]
        pub mod $page {}
    )+};
}

pages!(
    architecture,
    cache,
    cli,
    data,
    evidence,
    format,
    gcp,
    guarantees,
    idempotency,
    limits,
    locks,
    middleware,
    performance,
    recipes,
    schedules,
    testing,
    transactions
);

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
